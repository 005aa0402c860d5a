/* The functions that the file in `Rig(hooks=...)` defines, in C or C++. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Runs once at boot, with every motor stopped. It may block, and may create tasks. */
void hook_setup(void);

/* Reads the rig's CustomSensor number `index`, from 0, and returns false if that failed.
 * It runs once per period in the sensor task on core 0, and must return within `read_time`. */
bool hook_read_sensor(int index, int32_t *count);

#define HOOK_FULL_DUTY 2048

/* Applies the plant's input number `index`, from 0. `duty` is from -HOOK_FULL_DUTY to
 * HOOK_FULL_DUTY, and 0 while the motors are off. It runs once per period in the control task on
 * core 1, and must not block. */
void hook_write_actuator(int index, int32_t duty);

#ifdef __cplusplus
}
#endif
