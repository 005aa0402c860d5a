/* Counters of the double operations, and of the CCOUNT ticks that elapse outside them. */
#pragma once

#include <stdint.h>

extern uint64_t ticks_between_operations;
extern uint32_t operation_count, last_return_tick;
