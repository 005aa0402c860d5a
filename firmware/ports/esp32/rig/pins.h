/* Encoders on PCNT, motors on LEDC, the button and the LED. */
#pragma once

#include "rig/config.h"

/* Leaves the motors disconnected. */
void pins_configure(void);

void pins_read(SensorReading *reading);

/* If a motor's direction changes, this blocks for one PWM cycle and leaves that motor disconnected.
 * Follow it with pins_connect_motors or pins_disconnect_motors. */
void pins_set_duty(const TelemetryRecord *record);

void pins_set_led(bool is_on);

void pins_connect_motors(void);

/* Holds each PWM pin at its idle level, whatever LEDC does, and each brake or enable pin low.
 * Safe in an IRAM ISR and in a panic. */
void pins_disconnect_motors(void);
