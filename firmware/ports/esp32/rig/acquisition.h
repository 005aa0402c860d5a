/* Reads the I2C, ADC and custom sensors in their own task, so none can block a control step. */
#pragma once

#include "rig/config.h"

/* Configures the sensors, which blocks, and creates the task. */
void acquisition_configure(void);

/* Wakes the task to read every sensor once. A timer's ISR: returns whether to yield. */
bool acquisition_start_from_isr(void *unused);

/* Takes the registers that were read since the last call, or sets ALARM_FLAG_SENSOR_TIMEOUT. */
void acquisition_take_registers(SensorReading *reading);
