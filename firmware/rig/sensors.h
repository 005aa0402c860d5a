/* Decodes the raw readings of every sensor that is not a quadrature encoder. */
#pragma once

#include "rig/estimator.h"

/* A sensor's words in SensorReading.registers are a status, nonzero if the read failed, and then
 * its data: a burst of I2C registers, in the order of the bus, or one count. */
enum { SENSOR_STATUS_WORD, SENSOR_DATA_WORD };

/* The burst is INT_STATUS, then big-endian acceleration x, y, z, temperature and gyro x, y, z. */
#define MPU6050_BURST_REGISTER 0x3A
#define MPU6050_BURST_BYTES 15
#define MPU6050_DATA_READY 0x01 /* in INT_STATUS, which a read clears */
/* The burst is STATUS, then the big-endian RAW ANGLE. */
#define AS5600_BURST_REGISTER 0x0B
#define AS5600_BURST_BYTES 3

typedef struct {
    int32_t channel_values[CHANNEL_COUNT]; /* of the last valid reading, in the sensor's counts */
    bool has_angle[ENCODER_COUNT];         /* an AS5600 has had a valid reading */
} SensorState;

/* Returns the fault with the lowest code, if any. An invalid reading leaves that sensor's values
 * unchanged. Each AS5600 sets its entry of `counters`, which `estimator_update` then reads. */
Fault sensors_decode(SensorState *state, const SensorReading *reading, Axis *axes,
                     int32_t *counters);

/* Sets each controller input that a channel supplies. */
void sensors_write_inputs(const SensorState *state, int32_t *inputs);
