/* The rig's fixed-point configuration. mpc2c/rig/config.py generates the values. An effort is a
 * signed fraction of a motor's full scale, and a speed is in counts per period. */
#pragma once

#include <stdbool.h>

#include "generated/protocol.h"

/* An encoder's target position: set_point, or inputs[reference_index] * gain >> shift. */
typedef struct {
    int8_t state_index, reference_index; /* into the network's inputs, or -1 */
    int32_t gain;
    uint8_t shift;
    int32_t set_point, tolerance;
    bool periodic;
} PositionTarget;

#define ZONE_COUNT 32

/* A position's domain, divided into zones of width 2^width_bits. */
typedef struct {
    int32_t low;
    uint8_t width_bits;
    uint32_t equilibrium_mask; /* one bit for each zone that contains an equilibrium */
    int32_t effort_thresholds[OUTPUT_COUNT]; /* the effort change that must move the encoder */
} PositionZones;

/* Each is scaled by 2^GAIN_BITS. */
typedef struct {
    int32_t velocity_decay; /* the fraction of the speed that remains after one period */
    int32_t end_weight;     /* the final speed's weight in the mean speed of a period */
    int32_t position_gain, speed_gain, disturbance_gain;
} ObserverGains;

typedef struct {
    int8_t pins[2];                /* NO_PIN for an AS5600 */
    int32_t max_counts_per_step;   /* more is an impossible_encoder fault */
    uint32_t frozen_timeout_steps; /* steps under drive with no counts */
    bool driven_by[OUTPUT_COUNT];
    PositionTarget target;
    PositionZones zones;
    ObserverGains observer;
    int32_t input_gains[OUTPUT_COUNT]; /* the speed change per period at each motor's full effort */
} EncoderConfig;

/* A measured input of the controller, which is a state or a Measurement. Unless a channel supplies
 * it, it is zero + (a weighted sum over the encoders, of their counts or speeds >> shift). */
typedef struct {
    bool is_speed, periodic;
    uint8_t shift;
    int32_t zero;
    int64_t weights[ENCODER_COUNT];
} StateConfig;

typedef enum {
    SENSOR_KIND_MPU6050,
    SENSOR_KIND_AS5600,
    SENSOR_KIND_ADC,
    SENSOR_KIND_CUSTOM,
} SensorKind;

typedef struct {
    SensorKind kind;
    uint16_t register_index; /* of its first word in SensorReading.registers */
    uint8_t index;           /* of its first channel, or of an AS5600's encoder */
    uint8_t channel_count;
    int8_t bus, pins[2];          /* the I2C port, or -1, and its SDA and SCL */
    uint8_t address;              /* the I2C address, the ADC1 channel or the hook's index */
    uint8_t settings[4];          /* an MPU6050's SMPLRT_DIV, CONFIG, GYRO_CONFIG, ACCEL_CONFIG */
    uint16_t center_angle;        /* an AS5600's raw angle at its encoder's count zero */
    int32_t min_count, max_count; /* an ADC's or a hook's valid readings */
} SensorConfig;

/* One value of a sensor. The controller's input is zero + (the value x gain >> shift). */
typedef struct {
    uint8_t input_index;
    int8_t sources[2]; /* an MPU6050's signed value and 0, or the two arguments of atan2 */
    int32_t gain;
    uint8_t shift;
    int64_t zero;
} ChannelConfig;

typedef struct {
    int8_t pwm_pins[2], direction_pins[2]; /* all NO_PIN for a custom actuator */
    uint32_t frequency_hz;
    bool reverse, inverted;
    int32_t dead_zone_duty;
    int32_t effort_gain; /* effort = output x effort_gain >> effort_shift */
    uint8_t effort_shift;
    int8_t load_encoder;                     /* whose position determines the load, or -1 */
    int32_t holding_efforts[ZONE_COUNT + 1]; /* at that encoder's zone edges, or one value */
    int32_t min_effort, max_effort;
    int8_t enable_pin;       /* high only while the motors run. 0, a strapping pin, means none. */
    int32_t load_efforts[2]; /* the least and the most that disturbances add to a holding effort */
} MotorConfig;

typedef struct {
    uint32_t period_us;
    uint32_t link_timeout_steps, domain_timeout_steps, jog_steps, debounce_steps;
    int8_t button_pin, led_pin;
    EncoderConfig encoders[ENCODER_COUNT];
    StateConfig states[STATE_COUNT];
    MotorConfig motors[OUTPUT_COUNT];
    uint32_t reference_row_count;
    const int32_t *reference; /* run-time parameters, one row per step; the last row repeats */
    uint32_t acquisition_us;  /* the sensors' reads start this long before each step */
    SensorConfig sensors[SENSOR_COUNT];
    ChannelConfig channels[CHANNEL_COUNT];
} RigConfig;

extern const RigConfig rig;
