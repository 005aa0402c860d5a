/* The firmware as a program on this computer: its serial port is standard input and output. */
#define _POSIX_C_SOURCE 200809L

#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "core/board.h"
#include "core/controller.h"
#include "core/server.h"

const Board board_kind = BOARD_NATIVE;

void board_send(const uint8_t *bytes, size_t count) {
    while (count) {
        ssize_t sent = write(STDOUT_FILENO, bytes, count);
        if (sent < 0) exit(EXIT_FAILURE);
        bytes += sent;
        count -= (size_t)sent;
    }
}

static uint32_t get_time_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint32_t)now.tv_sec * 1000000000u + (uint32_t)now.tv_nsec;
}

void board_evaluate(PolicyState *state, const int32_t *inputs, Evaluation *evaluation) {
    uint32_t start = get_time_ns();
    evaluation->flags = (uint32_t)(state ? controller.step(state, inputs, evaluation->outputs)
                                         : controller.evaluate(inputs, evaluation->outputs));
    evaluation->elapsed = get_time_ns() - start;
}

uint32_t board_get_counter_mhz(void) { return 1000; }

/* Control steps run only on request here, so nothing can interrupt. */
void board_lock(void) {}
void board_unlock(void) {}

int main(void) {
    uint8_t bytes[4096];
    ssize_t count;
    while ((count = read(STDIN_FILENO, bytes, sizeof bytes)) > 0) {
        server_receive(bytes, (size_t)count);
    }
    return EXIT_SUCCESS;
}
