/* Encoders on PCNT, motors on LEDC, the button and the LED. */
#include "ports/esp32/rig/pins.h"

#include "driver/gpio.h"
#include "driver/ledc.h"
#include "driver/pcnt.h"
#include "esp_attr.h"
#include "esp_rom_gpio.h"
#include "esp_rom_sys.h"
#include "soc/gpio_reg.h"
#include "soc/gpio_sig_map.h"
#include "soc/soc.h"

#include "ports/esp32/rig/hooks.h"
#include "rig/motor.h"

#define PWM_MODE LEDC_LOW_SPEED_MODE
#define PWM_CHANNEL_COUNT (2 * OUTPUT_COUNT) /* motor m has channels 2m and 2m + 1 */
/* Of the 80 MHz bus clock. Shorter pulses are ignored, which sets MAX_COUNTS_PER_SECOND in
 * mpc2c/target/esp32.py. */
#define GLITCH_TICKS 80
/* One second and 2%, to cover the rounding of LEDC's clock divider. */
#define PADDED_SECOND_US 1020000

_Static_assert(HOOK_FULL_DUTY == FULL_DUTY, "hooks.h and protocol.h disagree");

/* Copies in RAM: `rig` is in flash, which an IRAM interrupt handler must not read. */
static int8_t channel_pins[PWM_CHANNEL_COUNT] = {[0 ... PWM_CHANNEL_COUNT - 1] = NO_PIN};
static uint64_t enable_pin_mask;

static int32_t applied_directions[OUTPUT_COUNT];

/* Routes the pin to its GPIO latch, which holds the motor's idle level. */
static void IRAM_ATTR disconnect_channel(int channel) {
    if (channel_pins[channel] == NO_PIN) return;
    esp_rom_gpio_connect_out_signal(channel_pins[channel], SIG_GPIO_OUT_IDX, false, false);
}

/* Sets the level before enabling the output, so that the pin never drives the wrong one. */
static void init_output(int pin, bool level) {
    if (pin == NO_PIN) return;
    ESP_ERROR_CHECK(gpio_set_level(pin, level));
    gpio_config_t config = {.pin_bit_mask = 1ull << pin, .mode = GPIO_MODE_OUTPUT};
    ESP_ERROR_CHECK(gpio_config(&config));
}

static void set_level(int pin, bool level) {
    if (pin != NO_PIN) gpio_set_level(pin, level);
}

static bool is_custom_actuator(const MotorConfig *motor) { return motor->pwm_pins[0] == NO_PIN; }

static void init_motor(int m) {
    const MotorConfig *motor = &rig.motors[m];
    if (motor->enable_pin) {
        init_output(motor->enable_pin, false);
        enable_pin_mask |= 1ull << motor->enable_pin;
    }
    if (is_custom_actuator(motor)) return;
    ledc_timer_config_t timer = {
        .speed_mode = PWM_MODE,
        .duty_resolution = (ledc_timer_bit_t)DUTY_BITS,
        .timer_num = (ledc_timer_t)m,
        .freq_hz = motor->frequency_hz,
        .clk_cfg = LEDC_USE_APB_CLK,
    };
    ESP_ERROR_CHECK(ledc_timer_config(&timer));
    for (int side = 0; side < 2; side++) {
        init_output(motor->direction_pins[side], false);
        int pin = motor->pwm_pins[side];
        if (pin == NO_PIN) continue;
        init_output(pin, motor->inverted);
        channel_pins[2 * m + side] = pin;
        ledc_channel_config_t channel = {
            .gpio_num = pin,
            .speed_mode = PWM_MODE,
            .channel = (ledc_channel_t)(2 * m + side),
            .timer_sel = (ledc_timer_t)m,
            .duty = (uint32_t)motor_compute_duty(motor, 0),
        };
        ESP_ERROR_CHECK(ledc_channel_config(&channel));
        esp_rom_gpio_connect_out_signal(pin, SIG_GPIO_OUT_IDX, false, false);
    }
}

/* Each channel counts both edges of one phase, in the direction that the other's level gives. The
 * count increases when A leads B. */
static void init_encoder(int e) {
    if (rig.encoders[e].pins[0] == NO_PIN) return;
    pcnt_unit_t unit = (pcnt_unit_t)e;
    for (int phase = 0; phase < 2; phase++) {
        pcnt_config_t config = {
            .pulse_gpio_num = rig.encoders[e].pins[phase],
            .ctrl_gpio_num = rig.encoders[e].pins[1 - phase],
            .lctrl_mode = phase ? PCNT_MODE_REVERSE : PCNT_MODE_KEEP,
            .hctrl_mode = phase ? PCNT_MODE_KEEP : PCNT_MODE_REVERSE,
            .pos_mode = PCNT_COUNT_INC,
            .neg_mode = PCNT_COUNT_DEC,
            .counter_h_lim = COUNTER_LIMIT,
            .counter_l_lim = -COUNTER_LIMIT,
            .unit = unit,
            .channel = (pcnt_channel_t)phase,
        };
        ESP_ERROR_CHECK(pcnt_unit_config(&config));
    }
    /* Enables the comparators that reset the count to zero. No interrupt is enabled. */
    ESP_ERROR_CHECK(pcnt_event_enable(unit, PCNT_EVT_H_LIM));
    ESP_ERROR_CHECK(pcnt_event_enable(unit, PCNT_EVT_L_LIM));
    ESP_ERROR_CHECK(pcnt_set_filter_value(unit, GLITCH_TICKS));
    ESP_ERROR_CHECK(pcnt_filter_enable(unit));
    ESP_ERROR_CHECK(pcnt_counter_pause(unit));
    ESP_ERROR_CHECK(pcnt_counter_clear(unit));
    ESP_ERROR_CHECK(pcnt_counter_resume(unit));
}

void pins_configure(void) {
    for (int m = 0; m < OUTPUT_COUNT; m++) init_motor(m);
    for (int e = 0; e < ENCODER_COUNT; e++) init_encoder(e);
    init_output(rig.led_pin, false);
    if (rig.button_pin != NO_PIN) {
        gpio_config_t config = {
            .pin_bit_mask = 1ull << rig.button_pin,
            .mode = GPIO_MODE_INPUT,
            .pull_up_en = GPIO_PULLUP_ENABLE,
        };
        ESP_ERROR_CHECK(gpio_config(&config));
    }
}

void pins_read(SensorReading *reading) {
    for (int e = 0; e < ENCODER_COUNT; e++) {
        int16_t count = 0;
        if (rig.encoders[e].pins[0] != NO_PIN) pcnt_get_counter_value((pcnt_unit_t)e, &count);
        reading->counts[e] = count;
    }
    reading->button = rig.button_pin != NO_PIN && !gpio_get_level(rig.button_pin);
}

/* A direction pin changes at once, but LEDC keeps the previous duty until its next cycle. A motor
 * whose direction changes is therefore disconnected until that cycle has started. */
void pins_set_duty(const TelemetryRecord *record) {
    uint32_t delay_us = 0;
    for (int m = 0; m < OUTPUT_COUNT; m++) {
        const MotorConfig *motor = &rig.motors[m];
#if HAS_CUSTOM_ACTUATOR
        if (is_custom_actuator(motor)) {
            hook_write_actuator(m, record->direction[m] * record->duty[m]);
            continue;
        }
#endif
        if (record->direction[m] != applied_directions[m]) {
            applied_directions[m] = record->direction[m];
            disconnect_channel(2 * m);
            disconnect_channel(2 * m + 1);
            uint32_t cycle_us = PADDED_SECOND_US / motor->frequency_hz + 1;
            if (cycle_us > delay_us) delay_us = cycle_us;
        }
        for (int side = 0; side < 2; side++) {
            bool is_selected = record->direction[m] == (side ? -1 : 1);
            set_level(motor->direction_pins[side], is_selected);
            if (motor->pwm_pins[side] == NO_PIN) continue;
            bool active = is_selected || motor->pwm_pins[1] == NO_PIN;
            ledc_channel_t channel = (ledc_channel_t)(2 * m + side);
            ledc_set_duty(PWM_MODE, channel,
                          active ? record->duty[m] : motor_compute_duty(motor, 0));
            ledc_update_duty(PWM_MODE, channel);
        }
    }
    esp_rom_delay_us(delay_us);
}

void pins_set_led(bool is_on) { set_level(rig.led_pin, is_on); }

void pins_connect_motors(void) {
    for (int c = 0; c < PWM_CHANNEL_COUNT; c++) {
        if (channel_pins[c] == NO_PIN) continue;
        esp_rom_gpio_connect_out_signal(channel_pins[c], LEDC_LS_SIG_OUT0_IDX + c, false, false);
    }
    REG_WRITE(GPIO_OUT_W1TS_REG, (uint32_t)enable_pin_mask);
    REG_WRITE(GPIO_OUT1_W1TS_REG, (uint32_t)(enable_pin_mask >> 32));
}

/* Writes the registers directly, because gpio_set_level is in flash. */
void IRAM_ATTR pins_disconnect_motors(void) {
    REG_WRITE(GPIO_OUT_W1TC_REG, (uint32_t)enable_pin_mask);
    REG_WRITE(GPIO_OUT1_W1TC_REG, (uint32_t)(enable_pin_mask >> 32));
    for (int c = 0; c < PWM_CHANNEL_COUNT; c++) disconnect_channel(c);
}
