/* Distinguishes an encoder that has stopped counting from an axis in equilibrium. */
#include "rig/frozen_encoder.h"

#include "rig/arithmetic.h"

/* Percentages of the distance from the holding effort to the limit. At its target, an axis may be
 * stationary under more effort, against an unmodeled load or a spinning wheel's friction. */
#define DRIVE_THRESHOLD_PERCENT 20
#define DRIVE_THRESHOLD_AT_TARGET_PERCENT 75
#define EFFORT_FILTER_STEPS 4

/* Score per step. An axis that stays off target while its motor turns another encoder scores too,
 * more slowly: with a failed encoder, a small effort could otherwise keep a wheel spinning
 * forever. */
enum { DRIVEN_WEIGHT = 4, OFF_TARGET_WEIGHT = 1 };

static bool is_at_target(const PositionTarget *target, const int32_t *inputs) {
    int64_t expected = target->set_point;
    if (target->reference_index >= 0) {
        expected =
            round_shift((int64_t)inputs[target->reference_index] * target->gain, target->shift);
    }
    int64_t error = inputs[target->state_index] - expected;
    if (target->periodic) error = (int32_t)error;
    return error >= -target->tolerance && error <= target->tolerance;
}

/* Returns a position's offset from the first zone, clamped to the range that the zones cover. */
static uint32_t get_zone_offset(const EncoderConfig *config, const int32_t *inputs) {
    int64_t offset = (int64_t)inputs[config->target.state_index] - config->zones.low;
    int64_t last = ((int64_t)ZONE_COUNT << config->zones.width_bits) - 1;
    return (uint32_t)(offset < 0 ? 0 : offset > last ? last : offset);
}

static bool has_equilibrium(const EncoderConfig *config, const int32_t *inputs) {
    return config->zones.equilibrium_mask >>
               (get_zone_offset(config, inputs) >> config->zones.width_bits) &
           1;
}

static int32_t get_holding_effort(const MotorConfig *motor, const int32_t *inputs) {
    if (motor->load_encoder < 0) return motor->holding_efforts[0];
    const EncoderConfig *config = rig.encoders + motor->load_encoder;
    uint32_t offset = get_zone_offset(config, inputs), width_bits = config->zones.width_bits;
    const int32_t *edges = motor->holding_efforts + (offset >> width_bits);
    int64_t increment = (int64_t)(edges[1] - edges[0]) * (offset & ((1u << width_bits) - 1));
    return edges[0] + (int32_t)round_shift(increment, width_bits);
}

static bool is_driving(const MotorConfig *motor, int32_t effort, int32_t holding, int32_t percent) {
    int32_t low = holding + motor->load_efforts[0], high = holding + motor->load_efforts[1];
    holding = effort < low ? low : effort > high ? high : effort;
    int32_t excess = effort - holding;
    int32_t headroom = (excess > 0 ? motor->max_effort : motor->min_effort) - holding;
    return excess && 100 * absolute_value(excess) >= percent * absolute_value(headroom);
}

static bool is_other_encoder_moving(int encoder_index, int m, const Axis *axes) {
    for (int other = 0; other < ENCODER_COUNT; other++) {
        if (other != encoder_index && rig.encoders[other].driven_by[m] && axes[other].count_delta) {
            return true;
        }
    }
    return false;
}

bool is_encoder_frozen(FrozenEncoderDetector *detector, int encoder_index, const Axis *axes,
                       const int32_t *inputs, const int32_t *efforts) {
    const EncoderConfig *config = rig.encoders + encoder_index;
    /* Low-pass filtered, since a high-gain controller may dither across one count in pulses. */
    int32_t *means = detector->mean_efforts;
    for (int m = 0; m < OUTPUT_COUNT; m++) {
        means[m] += (efforts[m] - means[m]) / EFFORT_FILTER_STEPS;
    }
    /* With one phase disconnected, an encoder still toggles between two adjacent counts. */
    if (axes[encoder_index].total_counts - detector->last_position + 1 > 2) {
        detector->last_position = axes[encoder_index].total_counts;
        detector->score = 0;
        __builtin_memcpy(detector->efforts_at_stop, means, sizeof detector->efforts_at_stop);
        return false;
    }
    bool has_target = config->target.state_index >= 0;
    bool on_target = has_target && is_at_target(&config->target, inputs);
    bool is_driven = false, is_stuck_off_target = false;
    for (int m = 0; m < OUTPUT_COUNT; m++) {
        if (!config->driven_by[m]) continue;
        const MotorConfig *motor = &rig.motors[m];
        int32_t percent = on_target ? DRIVE_THRESHOLD_AT_TARGET_PERCENT : DRIVE_THRESHOLD_PERCENT;
        is_driven |= is_driving(motor, means[m], get_holding_effort(motor, inputs), percent);
        if (!has_target || on_target || !is_other_encoder_moving(encoder_index, m, axes)) continue;
        /* At an equilibrium, the axis is expected to move only after a change of effort. */
        int32_t change = absolute_value(means[m] - detector->efforts_at_stop[m]);
        is_stuck_off_target |=
            !has_equilibrium(config, inputs) || change >= config->zones.effort_thresholds[m];
    }
    if (is_driven || is_stuck_off_target) {
        detector->score += is_driven ? DRIVEN_WEIGHT : OFF_TARGET_WEIGHT;
    } else if (detector->score) {
        detector->score--; /* so that isolated pulses do not accumulate */
    }
    return detector->score / DRIVEN_WEIGHT >= config->frozen_timeout_steps;
}
