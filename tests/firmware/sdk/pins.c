/* Fakes of GPIO, LEDC and PCNT, which follow their configuration as the hardware does. */
#include "sdk.h"

#define PINS 40
#define TRACE_CAPACITY 256

void sdk_advance_time(int microseconds);

/* State that the tests read and write. */
int sdk_stall_us;               /* the next change of duty takes this long */
double sdk_duty_range[2][PINS]; /* the minimum and maximum duty of each output */
uint64_t sdk_outputs;
int sdk_filter_ticks, sdk_total_delay_us;
/* The instantaneous duty of every pin after each write, until the array is full. */
double sdk_trace[TRACE_CAPACITY][PINS];
int sdk_trace_length;

static struct {
    bool latch, external_level, is_externally_driven, pulled_up;
    uint32_t signal;
} pins[PINS];
static struct {
    uint32_t set, active, previous;
    double cycle_end_us; /* the latest time at which `active` replaces `previous` */
    int timer;
} channels[8];
static int duty_bits[4];
static double cycle_us[4];
static struct {
    pcnt_config_t channels[2];
    int count;
    bool running;
} units[8];

static esp_err_t to_error_code(bool condition) { return condition ? ESP_OK : ESP_ERR_INVALID_ARG; }

/* In another translation unit than its caller, as in the SDK, so that the linker wraps it. */
void esp_ipc_isr_stall_abort(void) {}

/* Returns a pin's duty cycle, or -1 if it is not an output. */
double sdk_get_duty(int pin) {
    if (!(sdk_outputs >> pin & 1)) return -1;
    if (pins[pin].signal == SIG_GPIO_OUT_IDX) return pins[pin].latch;
    int channel = pins[pin].signal - LEDC_LS_SIG_OUT0_IDX;
    return channels[channel].active / (double)(1 << duty_bits[channels[channel].timer]);
}

/* Only the PWM clock sees a busy wait, so that control steps stay aligned with the plant's. */
void esp_rom_delay_us(uint32_t microseconds) { sdk_total_delay_us += microseconds; }
static double get_pwm_time_us(void) { return esp_timer_get_time() + sdk_total_delay_us; }

/* Like sdk_pin, but a new duty takes effect a whole PWM cycle late, which is the worst case. */
static double get_instantaneous_duty(int pin) {
    uint32_t channel = pins[pin].signal - LEDC_LS_SIG_OUT0_IDX;
    if (channel >= 8 || get_pwm_time_us() >= channels[channel].cycle_end_us) {
        return sdk_get_duty(pin);
    }
    return channels[channel].previous / (double)(1 << duty_bits[channels[channel].timer]);
}

static esp_err_t record_pin_change(void) {
    if (sdk_trace_length < TRACE_CAPACITY) {
        double *row = sdk_trace[sdk_trace_length++];
        for (int pin = 0; pin < PINS; pin++) row[pin] = get_instantaneous_duty(pin);
    }
    for (int pin = 0; pin < PINS; pin++) {
        double level = sdk_get_duty(pin);
        if (level >= 0 && level < sdk_duty_range[0][pin]) sdk_duty_range[0][pin] = level;
        if (level > sdk_duty_range[1][pin]) sdk_duty_range[1][pin] = level;
    }
    return ESP_OK;
}

void esp_rom_gpio_connect_out_signal(uint32_t pin, uint32_t signal, bool invert, bool invert_on) {
    bool known = signal == SIG_GPIO_OUT_IDX || signal - LEDC_LS_SIG_OUT0_IDX < 8;
    sdk_require(pin < 34 && known && !invert, "routed an invalid signal");
    if (pin >= 34 || !known) return;
    if (!(sdk_outputs >> pin & 1)) sdk_duty_range[0][pin] = 1;
    sdk_outputs |= 1ull << pin;
    pins[pin].signal = signal;
    record_pin_change();
}

esp_err_t gpio_config(const gpio_config_t *config) {
    int pin = __builtin_ctzll(config->pin_bit_mask);
    pins[pin].pulled_up = config->pull_up_en && pin < 34;
    if (config->mode == GPIO_MODE_OUTPUT) {
        esp_rom_gpio_connect_out_signal(pin, SIG_GPIO_OUT_IDX, false, false);
    }
    return to_error_code(pin < PINS);
}

esp_err_t gpio_set_level(int pin, uint32_t level) {
    sdk_require(pin >= 0 && pin < 34, "set a pin that is not an output");
    if (pin >= 0 && pin < 34) pins[pin].latch = level;
    return record_pin_change();
}

void REG_WRITE(uint32_t address, uint32_t value) {
    int first_pin = address < GPIO_OUT1_W1TS_REG ? 0 : 32;
    bool level = address == GPIO_OUT_W1TS_REG || address == GPIO_OUT1_W1TS_REG;
    for (int bit = 0; bit < 32; bit++) {
        if (value >> bit & 1) gpio_set_level(first_pin + bit, level);
    }
}

int gpio_get_level(int pin) {
    return pins[pin].is_externally_driven ? pins[pin].external_level : pins[pin].pulled_up;
}

esp_err_t ledc_timer_config(const ledc_timer_config_t *config) {
    duty_bits[config->timer_num] = config->duty_resolution;
    cycle_us[config->timer_num] = 1e6 / config->freq_hz;
    double divider = 80e6 / config->freq_hz / (1 << config->duty_resolution);
    return to_error_code(divider >= 1 && divider < 1024);
}

esp_err_t ledc_channel_config(const ledc_channel_config_t *config) {
    channels[config->channel].set = channels[config->channel].active = config->duty;
    channels[config->channel].timer = config->timer_sel;
    uint32_t signal = LEDC_LS_SIG_OUT0_IDX + config->channel;
    esp_rom_gpio_connect_out_signal(config->gpio_num, signal, false, false);
    return to_error_code(duty_bits[config->timer_sel] && config->speed_mode == LEDC_LOW_SPEED_MODE);
}

esp_err_t ledc_set_duty(int mode, ledc_channel_t channel, uint32_t duty) {
    sdk_require(duty <= 1u << duty_bits[channels[channel].timer], "more than full duty");
    channels[channel].set = duty;
    return ESP_OK;
}

esp_err_t ledc_update_duty(int mode, ledc_channel_t channel) {
    int stall_us = sdk_stall_us;
    sdk_stall_us = 0;
    sdk_advance_time(stall_us);
    channels[channel].previous = channels[channel].active;
    channels[channel].cycle_end_us = get_pwm_time_us() + cycle_us[channels[channel].timer];
    channels[channel].active = channels[channel].set;
    return record_pin_change();
}

esp_err_t pcnt_unit_config(const pcnt_config_t *config) {
    units[config->unit].channels[config->channel] = *config;
    units[config->unit].count = 123; /* until it is cleared */
    return to_error_code(config->pulse_gpio_num != config->ctrl_gpio_num &&
                         config->counter_l_lim < 0);
}
esp_err_t pcnt_event_enable(pcnt_unit_t unit, int event) { return ESP_OK; }
esp_err_t pcnt_set_filter_value(pcnt_unit_t unit, uint16_t ticks) {
    sdk_filter_ticks = ticks;
    return to_error_code(ticks < 1024);
}
esp_err_t pcnt_filter_enable(pcnt_unit_t unit) { return ESP_OK; }
esp_err_t pcnt_counter_pause(pcnt_unit_t unit) { return units[unit].running = false, ESP_OK; }
esp_err_t pcnt_counter_clear(pcnt_unit_t unit) { return units[unit].count = 0, ESP_OK; }
esp_err_t pcnt_counter_resume(pcnt_unit_t unit) { return units[unit].running = true, ESP_OK; }
esp_err_t pcnt_get_counter_value(pcnt_unit_t unit, int16_t *count) {
    return *count = units[unit].count, ESP_OK;
}

/* Drives an input externally. A level of -1 releases it. */
void sdk_drive_input(int pin, int level) {
    bool before = gpio_get_level(pin);
    pins[pin].is_externally_driven = level >= 0;
    pins[pin].external_level = level > 0;
    if (gpio_get_level(pin) == before) return;
    for (int i = 0; i < 16; i++) {
        const pcnt_config_t *config = &units[i / 2].channels[i % 2];
        if (!units[i / 2].running || config->pulse_gpio_num != pin) continue;
        int edge = before ? config->neg_mode : config->pos_mode;
        bool high = gpio_get_level(config->ctrl_gpio_num);
        int control = high ? config->hctrl_mode : config->lctrl_mode;
        int change = (edge == PCNT_COUNT_INC) - (edge == PCNT_COUNT_DEC);
        int *count = &units[i / 2].count;
        *count += control == PCNT_MODE_REVERSE ? -change : change;
        if (*count == config->counter_h_lim || *count == config->counter_l_lim) *count = 0;
    }
}

/* Generates quadrature edges. Counting up, A leads B. A pin of -1 is disconnected. */
void sdk_turn_encoder(int a, int b, long from, long to) {
    while (from != to) {
        from += from < to ? 1 : -1;
        if (a >= 0) sdk_drive_input(a, ((from + 1) >> 1) & 1);
        if (b >= 0) sdk_drive_input(b, (from >> 1) & 1);
    }
}
