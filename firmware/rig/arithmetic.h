/* Fixed-point rounding and saturation. */
#pragma once

#include <stdint.h>

/* Returns value / 2^bits, rounded half up. */
static inline int64_t round_shift(int64_t value, unsigned bits) {
    return bits ? ((value >> (bits - 1)) + 1) >> 1 : value;
}

static inline int32_t saturate(int64_t value, int32_t limit) {
    return value > limit ? limit : value < -limit ? -limit : (int32_t)value;
}

static inline int32_t absolute_value(int32_t value) { return value < 0 ? -value : value; }
