/* The firmware on QEMU's LX6 core: its serial port is QEMU's standard input and output. */
#include "core/board.h"
#include "core/controller.h"
#include "core/server.h"

/* Semihosting moves whole buffers, ten times as fast as the board's emulated UART moves bytes. */
enum { CALL_EXIT = 1, CALL_READ = 3, CALL_WRITE = 4 };
enum { STANDARD_INPUT = 0, STANDARD_OUTPUT = 1, INTERRUPTED = 4 };

typedef struct {
    int result, error;
} SemihostResult;

/* QEMU is told that an instruction takes 1024 ns, and this core's CCOUNT ticks every 25 ns. */
#define INSTRUCTION_NS 1024
#define TICK_NS 25
/* Between its two readings of CCOUNT, call_and_count_ticks runs one RSR and the call. */
#define CALL_INSTRUCTIONS 2

/* In start.S. */
int call_and_count_ticks(const void *first, const void *second, const void *third,
                         void (*function)(void), uint32_t *ticks);
extern uint32_t bridge_instructions; /* each call of the kernel adds those of the ABI bridge */
SemihostResult semihost(int call, int file, const void *bytes, size_t count);

const Board board_kind = BOARD_EMULATOR;

/* Returns the number of bytes transferred, or exits the emulator if the port has closed. */
static size_t transfer_bytes(int call, int file, const uint8_t *bytes, size_t count) {
    SemihostResult status = semihost(call, file, bytes, count);
    if (status.result > 0) return (size_t)status.result;
    if (status.result == 0 || status.error != INTERRUPTED) semihost(CALL_EXIT, 0, NULL, 0);
    return 0;
}

void board_send(const uint8_t *bytes, size_t count) {
    for (size_t sent = 0; sent < count;) {
        sent += transfer_bytes(CALL_WRITE, STANDARD_OUTPUT, bytes + sent, count - sent);
    }
}

void board_evaluate(PolicyState *state, const int32_t *inputs, Evaluation *evaluation) {
    void (*step)(void) = (void (*)(void))controller.step;
    void (*evaluate)(void) = (void (*)(void))controller.evaluate;
    int32_t *outputs = evaluation->outputs;
    uint32_t ticks;
    bridge_instructions = 0;
    evaluation->flags =
        (uint32_t)(state ? call_and_count_ticks(state, inputs, outputs, step, &ticks)
                         : call_and_count_ticks(inputs, outputs, NULL, evaluate, &ticks));
    uint64_t instructions = ((uint64_t)ticks * TICK_NS + INSTRUCTION_NS / 2) / INSTRUCTION_NS;
    evaluation->elapsed = (uint32_t)instructions - CALL_INSTRUCTIONS - bridge_instructions;
}

uint32_t board_get_counter_mhz(void) { return 0; }

/* Control steps run only on request here, so nothing can interrupt. */
void board_lock(void) {}
void board_unlock(void) {}

int main(void) {
    /* Within one page: QEMU reads once for each page that a buffer touches, and a read blocks. */
    static _Alignas(1024) uint8_t bytes[1024];
    for (;;) server_receive(bytes, transfer_bytes(CALL_READ, STANDARD_INPUT, bytes, sizeof bytes));
}
