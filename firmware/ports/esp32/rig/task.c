/* The stand-alone control loop: a timer, the task that it wakes, and the watchdog over both. */
#include "ports/esp32/rig/task.h"

#include "freertos/FreeRTOS.h"
#include "freertos/task.h"

#include "driver/timer.h"
#include "esp_attr.h"
#include "esp_rom_sys.h"
#include "esp_system.h"
#include "esp_task_wdt.h"
#include "esp_timer.h"

#include "core/board.h"
#include "ports/esp32/rig/acquisition.h"
#include "ports/esp32/rig/hooks.h"
#include "ports/esp32/rig/pins.h"
#include "rig/control.h"

/* The same core as the link, so that the step preempts the link and never runs in parallel. */
#define CONTROL_CORE 1
#define STACK_BYTES 16384
#define TIMER_GROUP TIMER_GROUP_0
#define CONTROL_TIMER TIMER_0
#define ACQUISITION_TIMER TIMER_1
#define APB_TICKS_PER_US 80
#define BLINK_US 250000

static TaskHandle_t task;
static volatile bool step_pending, has_overrun;

/* If the previous step is still pending, the task may be hung, so the ISR stops the motors. */
static bool IRAM_ATTR on_timer(void *unused) {
    (void)unused;
    if (step_pending) {
        has_overrun = true;
        pins_disconnect_motors();
    }
    step_pending = true;
    BaseType_t woken = pdFALSE;
    vTaskNotifyGiveFromISR(task, &woken);
    return woken == pdTRUE;
}

/* Every timer counts the same clock, so its alarm stays `lead_us` ahead of the control step. */
static void init_timer(timer_idx_t timer, timer_isr_t handler, uint32_t lead_us) {
    timer_config_t config = {
        .alarm_en = TIMER_ALARM_EN,
        .counter_en = TIMER_PAUSE,
        .intr_type = TIMER_INTR_LEVEL,
        .counter_dir = TIMER_COUNT_UP,
        .auto_reload = TIMER_AUTORELOAD_EN,
        .divider = APB_TICKS_PER_US,
    };
    ESP_ERROR_CHECK(timer_init(TIMER_GROUP, timer, &config));
    ESP_ERROR_CHECK(timer_set_counter_value(TIMER_GROUP, timer, lead_us));
    ESP_ERROR_CHECK(timer_set_alarm_value(TIMER_GROUP, timer, rig.period_us));
    ESP_ERROR_CHECK(timer_isr_callback_add(TIMER_GROUP, timer, handler, NULL, ESP_INTR_FLAG_IRAM));
}

/* An interrupt belongs to the core that allocates it, so the task itself calls this. */
static void start_timers(void) {
    init_timer(CONTROL_TIMER, on_timer, 0);
#if SENSOR_COUNT
    init_timer(ACQUISITION_TIMER, acquisition_start_from_isr, rig.acquisition_us);
    ESP_ERROR_CHECK(timer_start(TIMER_GROUP, ACQUISITION_TIMER));
#endif
    ESP_ERROR_CHECK(timer_start(TIMER_GROUP, CONTROL_TIMER));
}

static void run_control_step(void) {
    SensorReading reading = {.time_us = (uint32_t)esp_timer_get_time()};
    pins_read(&reading);
    board_lock();
    reading.alarms = has_overrun ? ALARM_FLAG_OVERRUN : 0;
    has_overrun = false;
    board_unlock();
#if SENSOR_COUNT
    acquisition_take_registers(&reading);
#endif

    TelemetryRecord record;
    control_run_step(&live_control, &reading, &record);
    pins_set_duty(&record);
    board_lock();
    if (record.drive && !has_overrun) {
        pins_connect_motors();
    } else {
        pins_disconnect_motors();
    }
    step_pending = false;
    board_unlock();
    telemetry_append(&live_control.telemetry, &record);
}

static void run_control_task(void *unused) {
    (void)unused;
    task = xTaskGetCurrentTaskHandle();
    uint32_t timeout_us = 2 * rig.period_us;
    ESP_ERROR_CHECK(esp_task_wdt_init(1 + timeout_us / 1000000, true));
    ESP_ERROR_CHECK(esp_task_wdt_add(task));
    start_timers();
    for (;;) {
        /* If the timer stops, this wait times out and the supervisor detects a late step. */
        ulTaskNotifyTake(pdTRUE, pdMS_TO_TICKS(timeout_us / 1000) + 2);
        run_control_step();
        esp_task_wdt_reset();
    }
}

static bool was_abnormal_reset(void) {
    /* The SDK reports this as ESP_RST_WDT, but it occurs only during boot: at every power-up of a
     * revision 0 chip, and on later ones if the flash starts slowly. A watchdog that expires in
     * the application, or in its panic handler, resets the CPU or the core with another code. */
    if (esp_rom_get_reset_reason(0) == RESET_REASON_SYS_RTC_WDT) return false;
    esp_reset_reason_t reason = esp_reset_reason();
    return reason == ESP_RST_TASK_WDT || reason == ESP_RST_INT_WDT || reason == ESP_RST_WDT ||
           reason == ESP_RST_PANIC || reason == ESP_RST_BROWNOUT;
}

void rig_start(void) {
    pins_configure();
#if HAS_CUSTOM_SENSOR || HAS_CUSTOM_ACTUATOR
    hook_setup();
#endif
#if SENSOR_COUNT
    acquisition_configure();
#endif
    if (was_abnormal_reset()) live_control.supervisor.fault = FAULT_WATCHDOG;
    BaseType_t result = xTaskCreatePinnedToCore(run_control_task, "control", STACK_BYTES, NULL,
                                                configMAX_PRIORITIES - 2, NULL, CONTROL_CORE);
    ESP_ERROR_CHECK(result == pdPASS ? ESP_OK : ESP_ERR_NO_MEM);
}

void rig_update_status_led(void) {
    uint32_t blinks = live_control.supervisor.fault;
    uint32_t slot = (uint32_t)(esp_timer_get_time() / BLINK_US % (2 * blinks + 4));
    pins_set_led(live_control.supervisor.drive || (slot < 2 * blinks && slot % 2 == 0));
}
