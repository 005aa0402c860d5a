/* The interface that each port implements for the portable core. */
#pragma once

#include <stddef.h>

#include "generated/protocol.h"
#include "generated/state.h"

extern const Board board_kind;

void board_send(const uint8_t *bytes, size_t count);

/* Runs one step on `state`, or only the network if that is NULL. It runs without preemption, and is
 * timed with the processor's counter. */
void board_evaluate(PolicyState *state, const int32_t *inputs, Evaluation *evaluation);

/* Returns that counter's rate, or 0 if it counts instructions. */
uint32_t board_get_counter_mhz(void);

/* A critical section that excludes the control step. Held only to copy one command. */
void board_lock(void);
void board_unlock(void);
