/* The hooks of the test bench: a sensor and an actuator that the tests read and write. */
#include "ports/esp32/rig/hooks.h"

void sdk_block(int microseconds);

int sdk_hook_count, sdk_hook_fails, sdk_hook_delay_us, sdk_hook_duties[2];
static bool is_set_up;

void hook_setup(void) { is_set_up = true; }

bool hook_read_sensor(int index, int32_t *count) {
    if (sdk_hook_delay_us) sdk_block(sdk_hook_delay_us);
    *count = sdk_hook_count;
    return is_set_up && index == 0 && !sdk_hook_fails;
}

void hook_write_actuator(int index, int32_t duty) { sdk_hook_duties[index] = duty; }
