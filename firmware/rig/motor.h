/* From a controller's output to an H-bridge's direction and duty. */
#pragma once

#include "rig/config.h"

#define FULL_DUTY (1 << DUTY_BITS)

int32_t motor_compute_effort(const MotorConfig *motor, int32_t output);

/* Returns the PWM pin's high time, from 0 to FULL_DUTY. */
int32_t motor_compute_duty(const MotorConfig *motor, int32_t effort);

/* Returns the H-bridge's direction, 1 or -1, or 0 for zero effort. */
int32_t motor_compute_direction(const MotorConfig *motor, int32_t effort);
