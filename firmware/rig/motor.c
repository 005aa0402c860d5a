/* From a controller's output to an H-bridge's direction and duty. */
#include "rig/motor.h"

#include "rig/arithmetic.h"

int32_t motor_compute_effort(const MotorConfig *motor, int32_t output) {
    int64_t effort = round_shift((int64_t)output * motor->effort_gain, motor->effort_shift);
    return saturate(effort, 1 << EFFORT_BITS);
}

int32_t motor_compute_duty(const MotorConfig *motor, int32_t effort) {
    int32_t duty_span = FULL_DUTY - motor->dead_zone_duty;
    int32_t scaled = (int32_t)round_shift(absolute_value(effort) * duty_span, EFFORT_BITS);
    int32_t duty = effort ? motor->dead_zone_duty + scaled : 0;
    return motor->inverted ? FULL_DUTY - duty : duty;
}

int32_t motor_compute_direction(const MotorConfig *motor, int32_t effort) {
    int32_t sign = (effort > 0) - (effort < 0);
    return motor->reverse ? -sign : sign;
}
