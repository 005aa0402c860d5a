/* Fakes of the ESP-IDF 4.4 functions that the port calls. Every SDK header includes this one. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define IRAM_ATTR

typedef int esp_err_t;
enum { ESP_OK = 0, ESP_ERR_NO_MEM = 0x101, ESP_ERR_INVALID_ARG = 0x102 };
enum { ESP_FAIL = -1, ESP_ERR_TIMEOUT = 0x107 };
void sdk_require(bool condition, const char *message);
#define ESP_ERROR_CHECK(call) sdk_require((call) == ESP_OK, #call)

/* System */
typedef enum {
    ESP_RST_POWERON = 1, ESP_RST_PANIC = 4, ESP_RST_INT_WDT, ESP_RST_TASK_WDT, ESP_RST_WDT,
    ESP_RST_BROWNOUT = 9,
} esp_reset_reason_t;
enum { ESP_LOG_NONE, ESP_INTR_FLAG_IRAM = 1 << 10 };
enum { RESET_REASON_SYS_RTC_WDT = 0x10 };
esp_reset_reason_t esp_reset_reason(void);
int esp_rom_get_reset_reason(int cpu);
void esp_rom_delay_us(uint32_t microseconds);
void esp_ipc_isr_stall_abort(void);
void esp_log_level_set(const char *tag, int level);
int64_t esp_timer_get_time(void);
uint32_t cpu_hal_get_cycle_count(void);
uint32_t ets_get_cpu_frequency(void);

/* FreeRTOS and the task watchdog */
typedef int BaseType_t, portMUX_TYPE;
typedef uint32_t TickType_t;
typedef void *TaskHandle_t;
enum { pdFALSE, pdTRUE, pdPASS = 1, configMAX_PRIORITIES = 25, portMUX_INITIALIZER_UNLOCKED = 0 };
#define portMAX_DELAY UINT32_MAX
#define pdMS_TO_TICKS(ms) ((TickType_t)(ms))
void portENTER_CRITICAL(portMUX_TYPE *lock);
void portEXIT_CRITICAL(portMUX_TYPE *lock);
BaseType_t xTaskCreatePinnedToCore(void (*run)(void *), const char *name, uint32_t stack_bytes,
                                   void *argument, unsigned priority, TaskHandle_t *out, int core);
TaskHandle_t xTaskGetCurrentTaskHandle(void);
uint32_t ulTaskNotifyTake(BaseType_t clear, TickType_t wait);
void vTaskDelay(TickType_t ticks);
void vTaskNotifyGiveFromISR(TaskHandle_t task, BaseType_t *woken);
esp_err_t esp_task_wdt_init(uint32_t seconds, bool panic);
esp_err_t esp_task_wdt_add(TaskHandle_t task);
esp_err_t esp_task_wdt_reset(void);

/* Timer */
enum {
    TIMER_GROUP_0 = 0, TIMER_0 = 0, TIMER_PAUSE = 0, TIMER_INTR_LEVEL = 0,
    TIMER_ALARM_EN = 1, TIMER_COUNT_UP = 1, TIMER_AUTORELOAD_EN = 1, TIMER_1 = 1,
};
typedef int timer_idx_t;
typedef bool (*timer_isr_t)(void *);
typedef struct {
    int alarm_en, counter_en, intr_type, counter_dir, auto_reload;
    uint32_t divider;
} timer_config_t;
esp_err_t timer_init(int group, int timer, const timer_config_t *config);
esp_err_t timer_set_counter_value(int group, int timer, uint64_t value);
esp_err_t timer_set_alarm_value(int group, int timer, uint64_t value);
esp_err_t timer_isr_callback_add(int group, int timer, bool (*isr)(void *), void *arg, int flags);
esp_err_t timer_start(int group, int timer);

/* UART */
enum {
    UART_NUM_0 = 0, UART_PARITY_DISABLE = 0, UART_HW_FLOWCTRL_DISABLE = 0, UART_SCLK_APB = 0,
    UART_STOP_BITS_1 = 1, UART_DATA_8_BITS = 3,
};
typedef struct {
    int baud_rate, data_bits, parity, stop_bits, flow_ctrl, source_clk;
} uart_config_t;
esp_err_t uart_driver_install(int port, int rx_size, int tx_size, int events, void *to, int flags);
esp_err_t uart_param_config(int port, const uart_config_t *config);
esp_err_t uart_set_rx_timeout(int port, uint8_t symbols);
esp_err_t uart_set_rx_full_threshold(int port, int bytes);
int uart_read_bytes(int port, void *bytes, uint32_t count, TickType_t wait);
int uart_write_bytes(int port, const void *bytes, size_t count);

/* GPIO */
enum {
    GPIO_MODE_INPUT = 1, GPIO_MODE_OUTPUT = 2, GPIO_PULLUP_ENABLE = 1,
    LEDC_LS_SIG_OUT0_IDX = 79, SIG_GPIO_OUT_IDX = 256,
};
typedef struct {
    uint64_t pin_bit_mask;
    int mode, pull_up_en;
} gpio_config_t;
esp_err_t gpio_config(const gpio_config_t *config);
esp_err_t gpio_set_level(int pin, uint32_t level);
int gpio_get_level(int pin);
void esp_rom_gpio_connect_out_signal(uint32_t pin, uint32_t signal, bool invert, bool invert_on);

enum { GPIO_OUT_W1TS_REG = 8, GPIO_OUT_W1TC_REG = 12 };
enum { GPIO_OUT1_W1TS_REG = 20, GPIO_OUT1_W1TC_REG = 24 };
void REG_WRITE(uint32_t address, uint32_t value);

/* I2C */
enum { I2C_MODE_MASTER = 1 };
typedef struct {
    int mode, sda_io_num, scl_io_num;
    bool sda_pullup_en, scl_pullup_en;
    struct {
        uint32_t clk_speed;
    } master;
} i2c_config_t;
esp_err_t i2c_param_config(int port, const i2c_config_t *config);
esp_err_t i2c_driver_install(int port, int mode, size_t rx_size, size_t tx_size, int flags);
esp_err_t i2c_master_write_to_device(int port, uint8_t address, const uint8_t *bytes, size_t count,
                                     TickType_t wait);
esp_err_t i2c_master_write_read_device(int port, uint8_t address, const uint8_t *bytes,
                                       size_t count, uint8_t *reply, size_t reply_count,
                                       TickType_t wait);

/* ADC */
typedef int adc1_channel_t;
enum { ADC_WIDTH_BIT_12 = 3, ADC_ATTEN_DB_12 = 3 };
esp_err_t adc1_config_width(int width);
esp_err_t adc1_config_channel_atten(adc1_channel_t channel, int attenuation);
int adc1_get_raw(adc1_channel_t channel);

/* Blocks the calling task, which must not be the control task. At boot, time passes instead. */
void sdk_block(int microseconds);

/* LEDC */
typedef int ledc_timer_bit_t, ledc_timer_t, ledc_channel_t;
enum { LEDC_LOW_SPEED_MODE = 1, LEDC_USE_APB_CLK = 2 };
typedef struct {
    int speed_mode, duty_resolution, timer_num, clk_cfg;
    uint32_t freq_hz;
} ledc_timer_config_t;
typedef struct {
    int gpio_num, speed_mode, channel, timer_sel;
    uint32_t duty;
} ledc_channel_config_t;
esp_err_t ledc_timer_config(const ledc_timer_config_t *config);
esp_err_t ledc_channel_config(const ledc_channel_config_t *config);
esp_err_t ledc_set_duty(int mode, ledc_channel_t channel, uint32_t duty);
esp_err_t ledc_update_duty(int mode, ledc_channel_t channel);

/* PCNT */
typedef int pcnt_unit_t, pcnt_channel_t;
enum { PCNT_MODE_KEEP = 0, PCNT_MODE_REVERSE = 1, PCNT_COUNT_INC = 1, PCNT_COUNT_DEC = 2 };
typedef struct {
    int pulse_gpio_num, ctrl_gpio_num, lctrl_mode, hctrl_mode, pos_mode, neg_mode;
    int16_t counter_h_lim, counter_l_lim;
    int unit, channel;
} pcnt_config_t;
esp_err_t pcnt_unit_config(const pcnt_config_t *config);
enum { PCNT_EVT_L_LIM = 1 << 4, PCNT_EVT_H_LIM = 1 << 5 };
esp_err_t pcnt_event_enable(pcnt_unit_t unit, int event);
esp_err_t pcnt_set_filter_value(pcnt_unit_t unit, uint16_t ticks);
esp_err_t pcnt_filter_enable(pcnt_unit_t unit);
esp_err_t pcnt_counter_pause(pcnt_unit_t unit);
esp_err_t pcnt_counter_clear(pcnt_unit_t unit);
esp_err_t pcnt_counter_resume(pcnt_unit_t unit);
esp_err_t pcnt_get_counter_value(pcnt_unit_t unit, int16_t *count);
