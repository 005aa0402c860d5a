/* Fakes of the clock, the tasks, the timers, the watchdog and the UART. */
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "sdk.h"

/* State that the tests read and write. */
const char *sdk_error;
int sdk_reset_reason = ESP_RST_POWERON, sdk_baud, sdk_task_starved, sdk_timer_stopped;
int sdk_watchdog_expired, sdk_rom_reset_reason;

typedef struct {
    ucontext_t context;
    void (*entry)(void *);
    int notifications;
    bool is_waiting; /* for a notification, and not only for `wake_us` */
    int64_t wake_us;
    char stack[1 << 18];
} Task;

static int64_t now_us, watchdog_reset_us, watchdog_us;
static int lock_depth;
static bool is_watchdog_enabled;
static struct {
    timer_isr_t isr;
    uint32_t divider;
    int64_t counter_us, period_us, alarm_us;
    bool running;
} timers[2];
static Task tasks[2], *running_task; /* one for each core */
static Task *const control_task = &tasks[1];
static ucontext_t main_context;

void sdk_require(bool condition, const char *message) {
    if (!condition && !sdk_error) sdk_error = message;
}

static esp_err_t to_error_code(bool condition) { return condition ? ESP_OK : ESP_ERR_INVALID_ARG; }

/* Constants are in writable RAM on the board, but read-only on the host. */
void sdk_flip_bit(uint8_t *byte) {
    size_t page = (size_t)getpagesize();
    mprotect(byte - (uintptr_t)byte % page, page, PROT_READ | PROT_WRITE);
    *byte ^= 1;
}

static void resume_task(Task *task) {
    running_task = task;
    swapcontext(&main_context, &task->context);
    running_task = NULL;
}

static void suspend_task(int64_t microseconds, bool is_waiting) {
    running_task->wake_us = now_us + microseconds;
    running_task->is_waiting = is_waiting;
    swapcontext(&running_task->context, &main_context);
}

/* When called from a task, this models the execution time of a step. */
void sdk_advance_time(int microseconds) {
    for (int64_t end = now_us + microseconds; now_us < end;) {
        now_us += 100;
        for (int t = 0; t < 2; t++) {
            if (!timers[t].running || sdk_timer_stopped || now_us < timers[t].alarm_us) continue;
            sdk_require(!lock_depth, "time passed with interrupts masked");
            timers[t].alarm_us += timers[t].period_us;
            timers[t].isr(NULL);
        }
        for (Task *task = tasks; task < tasks + 2; task++) {
            bool is_due = (task->is_waiting && task->notifications) || now_us >= task->wake_us;
            if (task->entry && !running_task && !sdk_task_starved && is_due) resume_task(task);
        }
        if (is_watchdog_enabled && now_us - watchdog_reset_us > watchdog_us) {
            sdk_watchdog_expired = 1;
        }
    }
}

void sdk_block(int microseconds) {
    sdk_require(running_task != control_task && !lock_depth, "blocked the control step");
    if (running_task) {
        suspend_task(microseconds, false);
    } else {
        sdk_advance_time((microseconds + 99) / 100 * 100);
    }
}

void vTaskDelay(TickType_t ticks) { sdk_block(1000 * ticks); }

/* The start of the panic handler. No task or interrupt runs again. */
void sdk_crash(void) {
    sdk_task_starved = sdk_timer_stopped = 1;
    esp_ipc_isr_stall_abort();
}

esp_reset_reason_t esp_reset_reason(void) { return sdk_reset_reason; }
int esp_rom_get_reset_reason(int cpu) { return sdk_rom_reset_reason; }
void esp_log_level_set(const char *tag, int level) {}
int64_t esp_timer_get_time(void) { return now_us + UINT32_MAX - 300000; /* wraps 32 bits soon */ }
uint32_t ets_get_cpu_frequency(void) { return 240; }

uint32_t cpu_hal_get_cycle_count(void) {
    static uint32_t cycles = UINT32_MAX - 1000;
    sdk_require(lock_depth, "timed with interrupts on");
    return cycles += 600;
}

void portENTER_CRITICAL(portMUX_TYPE *lock) { lock_depth++; }
void portEXIT_CRITICAL(portMUX_TYPE *lock) { sdk_require(--lock_depth >= 0, "unlocked twice"); }

static void enter_task(void) { running_task->entry(NULL); }

BaseType_t xTaskCreatePinnedToCore(void (*run)(void *), const char *name, uint32_t stack_bytes,
                                   void *argument, unsigned priority, TaskHandle_t *handle,
                                   int core) {
    Task *task = &tasks[core];
    sdk_require(!task->entry && priority > 1, "each task needs a core and a high priority");
    task->entry = run;
    getcontext(&task->context);
    task->context.uc_stack = (stack_t){.ss_sp = task->stack, .ss_size = sizeof task->stack};
    makecontext(&task->context, enter_task, 0);
    resume_task(task); /* its priority is higher, so it runs before this call returns */
    if (handle) *handle = task;
    return pdPASS;
}

TaskHandle_t xTaskGetCurrentTaskHandle(void) { return running_task; }

uint32_t ulTaskNotifyTake(BaseType_t clear, TickType_t wait) {
    sdk_require(running_task && !lock_depth, "blocked outside a task, or holding a lock");
    if (!running_task->notifications) suspend_task(1000 * (int64_t)wait, true);
    uint32_t taken = running_task->notifications;
    running_task->notifications = clear || !taken ? 0 : taken - 1;
    return taken;
}

void vTaskNotifyGiveFromISR(TaskHandle_t notified, BaseType_t *woken) {
    sdk_require(notified, "notified no task");
    if (notified) ((Task *)notified)->notifications++;
    *woken = pdTRUE;
}

esp_err_t esp_task_wdt_init(uint32_t seconds, bool panic) {
    watchdog_us = 1000000 * (int64_t)seconds;
    return to_error_code(seconds && panic);
}
esp_err_t esp_task_wdt_add(TaskHandle_t added) {
    return to_error_code(is_watchdog_enabled = added == control_task);
}
esp_err_t esp_task_wdt_reset(void) {
    if (running_task == control_task) watchdog_reset_us = now_us;
    return ESP_OK;
}

esp_err_t timer_init(int group, int timer, const timer_config_t *config) {
    timers[timer].divider = config->divider;
    return to_error_code(config->divider >= 2 && config->alarm_en && config->auto_reload &&
                         config->counter_dir);
}
esp_err_t timer_set_counter_value(int group, int timer, uint64_t value) {
    timers[timer].counter_us = (int64_t)(value * timers[timer].divider / 80);
    return to_error_code(timers[timer].divider);
}
esp_err_t timer_set_alarm_value(int group, int timer, uint64_t value) {
    timers[timer].period_us = (int64_t)(value * timers[timer].divider / 80);
    return to_error_code(timers[timer].divider);
}
esp_err_t timer_isr_callback_add(int group, int timer, timer_isr_t isr, void *argument, int flags) {
    timers[timer].isr = isr;
    return to_error_code(running_task == control_task); /* the interrupt belongs to its core */
}
esp_err_t timer_start(int group, int timer) {
    timers[timer].alarm_us = now_us + timers[timer].period_us - timers[timer].counter_us;
    return to_error_code(timers[timer].running = timers[timer].isr && timers[timer].period_us);
}

static struct {
    uint8_t bytes[1 << 16];
    size_t count, capacity;
} received, sent;

/* Like the driver, drops the bytes that overflow its buffer. */
void sdk_uart_inject(const uint8_t *bytes, size_t count) {
    if (count > received.capacity - received.count) count = received.capacity - received.count;
    memcpy(received.bytes + received.count, bytes, count);
    received.count += count;
}

size_t sdk_uart_drain(uint8_t *bytes) {
    size_t count = sent.count;
    memcpy(bytes, sent.bytes, count);
    sent.count = 0;
    return count;
}

esp_err_t uart_driver_install(int port, int rx_size, int tx_size, int events, void *to, int flags) {
    received.capacity = rx_size;
    return to_error_code(rx_size > 128 && (tx_size > 128 || !tx_size));
}
esp_err_t uart_param_config(int port, const uart_config_t *config) {
    sdk_baud = config->baud_rate;
    return to_error_code(config->data_bits == UART_DATA_8_BITS &&
                         config->stop_bits == UART_STOP_BITS_1);
}
esp_err_t uart_set_rx_timeout(int port, uint8_t symbols) { return to_error_code(symbols <= 126); }
esp_err_t uart_set_rx_full_threshold(int port, int bytes) { return to_error_code(bytes < 127); }

int uart_read_bytes(int port, void *bytes, uint32_t count, TickType_t wait) {
    sdk_require(!running_task && !lock_depth, "read the UART in a task, or holding a lock");
    sdk_require(count == 1 || !wait, "waited for more bytes than a frame may have left");
    if (count > received.count) count = received.count;
    memcpy(bytes, received.bytes, count);
    memmove(received.bytes, received.bytes + count, received.count -= count);
    return count;
}

int uart_write_bytes(int port, const void *bytes, size_t count) {
    sdk_require(!running_task && !lock_depth,
                "wrote to the UART in the control task, or holding a lock");
    if (sent.count + count > sizeof sent.bytes) return -1;
    memcpy(sent.bytes + sent.count, bytes, count);
    sent.count += count;
    return count;
}
