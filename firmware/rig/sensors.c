/* Decodes the raw readings of every sensor that is not a quadrature encoder. */
#include "rig/sensors.h"

#include "rig/arithmetic.h"

#define AS5600_MAGNET_DETECTED 0x20
#define AS5600_COUNTS 4096

/* atan(2^-i), with 2^32 steps per turn. */
static const uint32_t cordic_angles[] = {
    536870912, 316933406, 167458907, 85004756, 42667331, 21354465, 10679838, 5340245, 2670163,
    1335087,   667544,    333772,    166886,   83443,    41722,    20861,    10430,   5215,
};
/* A 16-bit vector is at most 2^15.5 long, and the rotations lengthen it by 1.65: under 2^30. */
#define CORDIC_SCALE (1 << 13)

/* Returns atan2(y, x) with 2^32 steps per turn, for |x| and |y| up to 2^15. */
static int32_t compute_atan2(int32_t y, int32_t x) {
    uint32_t angle = x < 0 ? 1u << 31 : 0;
    y *= x < 0 ? -CORDIC_SCALE : CORDIC_SCALE;
    x = absolute_value(x) * CORDIC_SCALE;
    for (unsigned i = 0; i < sizeof cordic_angles / sizeof *cordic_angles; i++) {
        int32_t sign = y < 0 ? -1 : 1, rotated_x = x + sign * (y >> i);
        y -= sign * (x >> i);
        x = rotated_x;
        angle += (uint32_t)sign * cordic_angles[i];
    }
    return (int32_t)angle;
}

/* `source` is the position of a 16-bit value in the burst, from 1. Its sign is the result's. */
static int32_t get_mpu6050_value(const uint8_t *burst, int source) {
    const uint8_t *bytes = burst + 2 * absolute_value(source) - 1;
    int32_t value = (int16_t)(bytes[0] << 8 | bytes[1]);
    return source < 0 ? -value : value;
}

/* A chip that lost power restarts asleep. It then replies with zeros, and has no new data. */
static Fault decode_mpu6050(const SensorConfig *sensor, const uint8_t *burst, int32_t *values) {
    if (!(burst[0] & MPU6050_DATA_READY)) return FAULT_SENSOR_READ_FAILED;
    for (int c = sensor->index; c < sensor->index + sensor->channel_count; c++) {
        const int8_t *sources = rig.channels[c].sources;
        int32_t value = get_mpu6050_value(burst, sources[0]);
        values[c] = sources[1] ? compute_atan2(value, get_mpu6050_value(burst, sources[1])) : value;
    }
    return FAULT_NONE;
}

/* Turns are counted by taking the shorter way from the last angle. The first angle is not a
 * movement, so it goes directly into the position. */
static Fault decode_as5600(const SensorConfig *sensor, const uint8_t *burst, bool *has_angle,
                           Axis *axis, int32_t *counter) {
    if (!(burst[0] & AS5600_MAGNET_DETECTED)) return FAULT_MAGNET_LOST;
    uint32_t angle = (uint32_t)(burst[1] << 8 | burst[2]);
    uint32_t change = angle - sensor->center_angle - (uint32_t)axis->total_counts;
    int32_t count_delta =
        (int32_t)((change + AS5600_COUNTS / 2) % AS5600_COUNTS) - AS5600_COUNTS / 2;
    if (*has_angle) {
        *counter = (axis->counter + count_delta) % COUNTER_LIMIT;
    } else {
        axis->total_counts = (uint64_t)count_delta;
    }
    *has_angle = true;
    return FAULT_NONE;
}

static Fault decode_count(const SensorConfig *sensor, int32_t count, int32_t *values) {
    if (count < sensor->min_count || count > sensor->max_count) return FAULT_SENSOR_OUT_OF_RANGE;
    values[sensor->index] = count;
    return FAULT_NONE;
}

static Fault decode_sensor(SensorState *state, const SensorConfig *sensor,
                           const SensorReading *reading, Axis *axes, int32_t *counters) {
    const int32_t *words = reading->registers + sensor->register_index;
    const uint8_t *burst = (const uint8_t *)(words + SENSOR_DATA_WORD);
    int index = sensor->index;
    if (sensor->kind == SENSOR_KIND_AS5600) counters[index] = axes[index].counter;
    if (reading->alarms & ALARM_FLAG_SENSOR_TIMEOUT) return FAULT_SENSOR_TIMEOUT;
    if (words[SENSOR_STATUS_WORD]) return FAULT_SENSOR_READ_FAILED;
    switch (sensor->kind) {
    case SENSOR_KIND_MPU6050: return decode_mpu6050(sensor, burst, state->channel_values);
    case SENSOR_KIND_AS5600:
        return decode_as5600(sensor, burst, state->has_angle + index, axes + index,
                             counters + index);
    default: return decode_count(sensor, words[SENSOR_DATA_WORD], state->channel_values);
    }
}

Fault sensors_decode(SensorState *state, const SensorReading *reading, Axis *axes,
                     int32_t *counters) {
    Fault lowest = FAULT_NONE;
    for (int s = 0; s < SENSOR_COUNT; s++) {
        Fault fault = decode_sensor(state, rig.sensors + s, reading, axes, counters);
        if (fault && (!lowest || fault < lowest)) lowest = fault;
    }
    return lowest;
}

void sensors_write_inputs(const SensorState *state, int32_t *inputs) {
    for (int c = 0; c < CHANNEL_COUNT; c++) {
        const ChannelConfig *channel = rig.channels + c;
        int64_t product = (int64_t)state->channel_values[c] * channel->gain;
        int64_t input = channel->zero + round_shift(product, channel->shift);
        inputs[channel->input_index] =
            rig.states[channel->input_index].periodic ? (int32_t)input : saturate(input, INT32_MAX);
    }
}
