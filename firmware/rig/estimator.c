/* From the encoders' hardware counters to the controller's integer states. */
#include "rig/estimator.h"

#include "rig/arithmetic.h"

#define MAX_SPEED ((int32_t)COUNTER_LIMIT << SPEED_BITS)

/* The counter resets to zero at either limit, so a difference is known only modulo that limit. */
static int32_t get_count_delta(int32_t previous, int32_t current) {
    int32_t count_delta = (current % COUNTER_LIMIT - previous % COUNTER_LIMIT) % COUNTER_LIMIT;
    if (count_delta > COUNTER_LIMIT / 2) return count_delta - COUNTER_LIMIT;
    if (count_delta < -COUNTER_LIMIT / 2) return count_delta + COUNTER_LIMIT;
    return count_delta;
}

/* An alpha-beta-gamma observer with a model of the motor input and the damping. A backward
 * difference lags by half a period, which is enough to make a high-gain controller oscillate. */
static void update_observer(Axis *axis, const EncoderConfig *config, const int32_t *efforts) {
    const ObserverGains *gains = &config->observer;
    int64_t decayed_speed = round_shift((int64_t)axis->speed * gains->velocity_decay, GAIN_BITS);
    int64_t speed_change = decayed_speed - axis->speed + axis->disturbance;
    for (int m = 0; m < OUTPUT_COUNT; m++) {
        speed_change += round_shift((int64_t)config->input_gains[m] * efforts[m], EFFORT_BITS);
    }
    int64_t predicted = axis->position_offset + axis->speed +
                        round_shift(speed_change * gains->end_weight, GAIN_BITS);
    int64_t innovation = (int64_t)axis->count_delta * (1 << SPEED_BITS) - predicted;
    axis->position_offset =
        saturate(round_shift(innovation * gains->position_gain, GAIN_BITS) - innovation, MAX_SPEED);
    speed_change += round_shift(innovation * gains->speed_gain, GAIN_BITS);
    axis->speed = saturate(axis->speed + speed_change, MAX_SPEED);
    axis->disturbance =
        saturate(axis->disturbance + round_shift(innovation * gains->disturbance_gain, GAIN_BITS),
                 MAX_SPEED);
}

/* Unsigned sums wrap, as an angle should. The host has bounded the weights for the other states. */
static int32_t compute_state(const Estimator *estimator, const StateConfig *config) {
    uint64_t sum = 0;
    for (int e = 0; e < ENCODER_COUNT; e++) {
        const Axis *axis = &estimator->axes[e];
        uint64_t measured = config->is_speed ? (uint64_t)axis->speed : axis->total_counts;
        sum += (uint64_t)config->weights[e] * measured;
    }
    int64_t state = config->zero + round_shift((int64_t)sum, config->shift);
    return config->periodic ? (int32_t)state : saturate(state, INT32_MAX);
}

void estimator_update(Estimator *estimator, const int32_t *counters, const int32_t *efforts,
                      int32_t *states) {
    for (int e = 0; e < ENCODER_COUNT; e++) {
        Axis *axis = &estimator->axes[e];
        axis->count_delta = get_count_delta(axis->counter, counters[e]);
        axis->counter = counters[e];
        axis->total_counts += (uint64_t)axis->count_delta;
        update_observer(axis, &rig.encoders[e], efforts);
    }
    for (int s = 0; s < STATE_COUNT; s++) states[s] = compute_state(estimator, &rig.states[s]);
}
