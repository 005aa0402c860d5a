/* The stand-alone control loop: a timer, the task that it wakes, and the watchdog over both. */
#pragma once

void rig_start(void);

/* The LED is on while the motors are enabled. After a fault, it blinks the fault's code. */
void rig_update_status_led(void);
