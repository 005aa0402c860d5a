/* The ESP32 port: the link on UART0, and timing by the cycle counter. */
#include "ports/esp32/esp32.h"

#include "driver/uart.h"
#include "esp32/rom/ets_sys.h"
#include "esp_attr.h"
#include "esp_log.h"
#include "freertos/FreeRTOS.h"
#include "hal/cpu_hal.h"

#include "core/board.h"
#include "core/controller.h"
#include "core/frame.h"
#include "core/server.h"

#if HAS_RIG
#include "ports/esp32/rig/pins.h"
#include "ports/esp32/rig/task.h"
#else
static void IRAM_ATTR pins_disconnect_motors(void) {}
static void rig_start(void) {}
static void rig_update_status_led(void) {}
#endif

#define LINK_UART UART_NUM_0
#define READ_TIMEOUT_MS 20
/* By default the driver holds received bytes until the line has been idle for ten symbols. */
#define IDLE_SYMBOLS 2
/* Half of the hardware FIFO, to leave room for what arrives while interrupts are masked. */
#define FIFO_THRESHOLD 64

const Board board_kind = BOARD_ESP32;

static portMUX_TYPE lock = portMUX_INITIALIZER_UNLOCKED;

void board_lock(void) { portENTER_CRITICAL(&lock); }
void board_unlock(void) { portEXIT_CRITICAL(&lock); }

void board_send(const uint8_t *bytes, size_t count) { uart_write_bytes(LINK_UART, bytes, count); }

/* In IRAM, so that its own code adds no flash cache miss between the two counter reads. */
void IRAM_ATTR board_evaluate(PolicyState *state, const int32_t *inputs, Evaluation *evaluation) {
    PolicyFunction *volatile evaluate = controller.evaluate;
    StepFunction *volatile step = controller.step;
    portENTER_CRITICAL(&lock);
    uint32_t start = cpu_hal_get_cycle_count();
    int flags = STATE_WORDS && state ? step(state, inputs, evaluation->outputs)
                                     : evaluate(inputs, evaluation->outputs);
    evaluation->elapsed = cpu_hal_get_cycle_count() - start;
    portEXIT_CRITICAL(&lock);
    evaluation->flags = (uint32_t)flags;
}

uint32_t board_get_counter_mhz(void) { return ets_get_cpu_frequency(); }

/* PWM continues through a crash and the restart. The SDK has no hook for that, but its panic
 * handler and its brownout restart both call this right after stalling the other core. */
void __real_esp_ipc_isr_stall_abort(void);
void IRAM_ATTR __wrap_esp_ipc_isr_stall_abort(void) {
    __real_esp_ipc_isr_stall_abort();
    pins_disconnect_motors();
}

/* Xtensa erratum 572: with the loop buffer on, a hardware loop can raise a false exception.
 * Every call of the kernel is on this core, so platformio.ini defines MPC2C_MEMCTL_CLEARED. */
static void disable_loop_buffer(void) {
#ifdef __XTENSA__
    __asm__ volatile("wsr %0, memctl; isync" : : "r"(0));
#endif
}

void esp32_start(void) {
    disable_loop_buffer();
    esp_log_level_set("*", ESP_LOG_NONE);
    rig_start(); /* first, since it sets the motor pins to their idle level */

    uart_config_t uart = {
        .baud_rate = LINK_BAUD_RATE,
        .data_bits = UART_DATA_8_BITS,
        .parity = UART_PARITY_DISABLE,
        .stop_bits = UART_STOP_BITS_1,
        .flow_ctrl = UART_HW_FLOWCTRL_DISABLE,
        .source_clk = UART_SCLK_APB,
    };
    ESP_ERROR_CHECK(
        uart_driver_install(LINK_UART, 4 * MAX_ENCODED_BYTES, 2 * MAX_ENCODED_BYTES, 0, NULL, 0));
    ESP_ERROR_CHECK(uart_param_config(LINK_UART, &uart));
    ESP_ERROR_CHECK(uart_set_rx_timeout(LINK_UART, IDLE_SYMBOLS));
    ESP_ERROR_CHECK(uart_set_rx_full_threshold(LINK_UART, FIFO_THRESHOLD));
}

void esp32_serve(void) {
    uint8_t bytes[FIFO_THRESHOLD];
    /* A read blocks until its buffer is full, so wait for one byte and then poll for the rest. */
    int count = uart_read_bytes(LINK_UART, bytes, 1, pdMS_TO_TICKS(READ_TIMEOUT_MS));
    while (count > 0) {
        server_receive(bytes, (size_t)count);
        count = uart_read_bytes(LINK_UART, bytes, sizeof bytes, 0);
    }
    rig_update_status_led();
}
