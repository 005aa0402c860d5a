/* Instrumented software double arithmetic. It truncates, and flushes subnormals to zero. */
#include "soft_float.h"

#define SIGN (1ull << 63)
#define HIDDEN_BIT (1ull << 52)
#define INFINITE (0x7FFull << 52)

uint64_t ticks_between_operations;
uint32_t operation_count, last_return_tick;

/* Defines name(a, b), which reads CCOUNT on entry and exit. That adds 3 counted instructions. */
#define OPERATION(name, result)                                                   \
    __asm__(".pushsection .text." #name ",\"ax\"\n.literal_position\n.align 4\n"  \
            ".global " #name "\n" #name ":\n"                                     \
            "rsr a6, ccount; addi a1, a1, -16; s32i a0, a1, 0\n"                  \
            "call0 compute" #name "\n"                                            \
            "l32i a0, a1, 0; addi a1, a1, 16; movi a7, last_return_tick\n"        \
            "rsr a6, ccount; s32i a6, a7, 0; ret\n.popsection");                  \
    uint64_t compute##name(uint64_t a, uint64_t b, uint32_t now) {                \
        (void)b, operation_count++;                                               \
        ticks_between_operations += now - last_return_tick;                       \
        return (uint64_t)(result);                                                \
    }

static int get_exponent(uint64_t x) { return (int)(x >> 52 & 0x7FF); }
static uint64_t get_mantissa(uint64_t x) {
    return get_exponent(x) ? (x & (HIDDEN_BIT - 1)) | HIDDEN_BIT : 0;
}
static int is_nan(uint64_t x) { return (x & ~SIGN) > INFINITE; }
static int is_finite(uint64_t x) { return get_exponent(x) < 0x7FF; }

/* Returns significand * 2^(exponent - 1075) as a double, rounded toward zero. */
static uint64_t pack_double(uint64_t sign, int exponent, uint64_t significand) {
    if (!significand) return sign;
    for (; significand >= 2 * HIDDEN_BIT; exponent++) significand >>= 1;
    for (; significand < HIDDEN_BIT; exponent--) significand <<= 1;
    if (exponent <= 0) return sign;
    if (exponent >= 0x7FF) return sign | INFINITE;
    return sign | (uint64_t)exponent << 52 | (significand - HIDDEN_BIT);
}

static uint64_t add(uint64_t a, uint64_t b) {
    if ((a & ~SIGN) < (b & ~SIGN)) return add(b, a);
    if (!is_finite(a)) return a == (b ^ SIGN) ? ~0ull : a;
    int alignment = get_exponent(a) - get_exponent(b);
    uint64_t large = get_mantissa(a) << 3;
    uint64_t small = alignment < 56 ? get_mantissa(b) << 3 >> alignment : 0;
    uint64_t significand = (a ^ b) & SIGN ? large - small : large + small;
    return pack_double(a & SIGN, get_exponent(a) - 3, significand);
}

static uint64_t multiply(uint64_t a, uint64_t b) {
    uint64_t x = get_mantissa(a), y = get_mantissa(b), sign = (a ^ b) & SIGN;
    if (is_nan(a) || is_nan(b)) return ~0ull;
    if (!is_finite(a) || !is_finite(b)) return x && y ? sign | INFINITE : ~0ull;
    uint64_t middle = (x >> 26) * (y % (1 << 26)) + (y >> 26) * (x % (1 << 26));
    uint64_t significand = ((x >> 26) * (y >> 26) << 4) + (middle >> 22);
    return pack_double(sign, get_exponent(a) + get_exponent(b) - 1027, significand);
}

static uint64_t divide(uint64_t a, uint64_t b) {
    uint64_t remainder = get_mantissa(a), y = get_mantissa(b);
    uint64_t sign = (a ^ b) & SIGN, significand = 0;
    if (is_nan(a) || is_nan(b) || !(remainder | y)) return ~0ull;
    if (!is_finite(a) && !is_finite(b)) return ~0ull;
    if (!y || !is_finite(a)) return sign | INFINITE;
    if (!is_finite(b)) return sign;
    for (int bit = 0; bit < 54; bit++, remainder <<= 1) {
        significand = significand << 1 | (remainder >= y);
        if (remainder >= y) remainder -= y;
    }
    return pack_double(sign, get_exponent(a) - get_exponent(b) + 1022, significand);
}

static uint64_t compute_sqrt(uint64_t a) {
    if (!get_exponent(a) || a == INFINITE) return a;
    if (a > INFINITE) return ~0ull;
    uint64_t guess = (a >> 1) + (1023ull << 51);
    for (int step = 0; step < 5; step++) guess = add(guess, divide(a, guess)) - HIDDEN_BIT;
    return guess;
}

static int compare(uint64_t a, uint64_t b, int if_nan) {
    int64_t x = (int64_t)(a & SIGN ? SIGN - a : a), y = (int64_t)(b & SIGN ? SIGN - b : b);
    return is_nan(a) || is_nan(b) ? if_nan : (x > y) - (x < y);
}

static uint64_t convert_from_integer(int64_t n) {
    return pack_double(n < 0 ? SIGN : 0, 1075, (uint64_t)(n < 0 ? -n : n));
}

static int32_t convert_to_integer(uint64_t a) {
    int32_t magnitude =
        get_exponent(a) < 1023 ? 0 : (int32_t)(get_mantissa(a) >> (1075 - get_exponent(a)));
    return a & SIGN ? -magnitude : magnitude;
}

OPERATION(__adddf3, add(a, b))
OPERATION(__subdf3, add(a, b ^ SIGN))
OPERATION(__muldf3, multiply(a, b))
OPERATION(__divdf3, divide(a, b))
OPERATION(__eqdf2, compare(a, b, 1))
OPERATION(__nedf2, compare(a, b, 1))
OPERATION(__ltdf2, compare(a, b, 1))
OPERATION(__ledf2, compare(a, b, 1))
OPERATION(__gtdf2, compare(a, b, -1))
OPERATION(__gedf2, compare(a, b, -1))
OPERATION(__floatsidf, convert_from_integer((int32_t)a))
OPERATION(__fixdfsi, convert_to_integer(a))
OPERATION(sqrt, compute_sqrt(a))
OPERATION(fmin, is_nan(a) || compare(a, b, -1) > 0 ? b : a)
OPERATION(fmax, is_nan(a) || compare(a, b, 1) < 0 ? b : a)
