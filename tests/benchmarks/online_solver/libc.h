/* The parts of libc that CasADi's generated code needs. The emulator's toolchain has no libc. */
#pragma once

#include <stddef.h>

#define INFINITY __builtin_inf()
#define NAN __builtin_nan("")
#define fabs __builtin_fabs

double sqrt(double x);
double fmin(double x, double y);
double fmax(double x, double y);

/* Taylor series, after reducing the argument to [-pi/2, pi/2]. */
__attribute__((noinline, unused)) static double sin(double x) {
    const double pi = 3.14159265358979323846;
    int half_turns = (int)(x / pi + (x < 0 ? -0.5 : 0.5));
    double reduced = x - pi * half_turns, square = reduced * reduced, sum = 1;
#pragma GCC unroll 9
    for (int n = 19; n > 1; n -= 2) sum = 1 - sum * square * (1.0 / (n * (n - 1)));
    return half_turns & 1 ? -reduced * sum : reduced * sum;
}

static inline double cos(double x) { return sin(x + 1.57079632679489661923); }
