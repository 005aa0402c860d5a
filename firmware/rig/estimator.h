/* From the encoders' hardware counters to the controller's integer states. */
#pragma once

#include "rig/config.h"

typedef struct {
    int32_t counter;         /* as last read */
    int32_t count_delta;     /* counts in the last period */
    uint64_t total_counts;   /* counts since power-up, in two's complement */
    int32_t position_offset; /* estimated minus measured position */
    int32_t speed;
    int32_t disturbance; /* unmodeled change of speed per period */
} Axis;

typedef struct {
    Axis axes[ENCODER_COUNT];
} Estimator;

/* `efforts` are those that the motors applied since the last call. */
void estimator_update(Estimator *estimator, const int32_t *counters, const int32_t *efforts,
                      int32_t *states);
