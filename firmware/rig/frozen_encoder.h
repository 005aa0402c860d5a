/* Distinguishes an encoder that has stopped counting from an axis in equilibrium. */
#pragma once

#include "rig/estimator.h"

typedef struct {
    uint64_t last_position; /* the count at which the encoder last stopped */
    uint32_t score;
    int32_t mean_efforts[OUTPUT_COUNT];
    int32_t efforts_at_stop[OUTPUT_COUNT]; /* mean_efforts at that step */
} FrozenEncoderDetector;

/* Call once per period for each encoder, while the motors run. */
bool is_encoder_frozen(FrozenEncoderDetector *detector, int encoder_index, const Axis *axes,
                       const int32_t *inputs, const int32_t *efforts);
