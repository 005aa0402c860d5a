/* Solves each case, and writes its outputs and counts to standard output. */
#include "soft_float.h"
#include "solver.h"

#include "cases.h" /* Must follow solver.h. */

enum { CALL_EXIT = 1, CALL_WRITE = 4 };
int semihost(int call, int file, const void *bytes, unsigned count);

static double work[solve_SZ_W];
static casadi_int integer_work[solve_SZ_IW];

int main(void) {
    for (unsigned i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct { double outputs[OUTPUTS]; uint64_t ticks, operation_count; } record;
        const double *arguments[solve_SZ_ARG] = {cases[i]};
        double *results[solve_SZ_RES] = {record.outputs};
        operation_count = 0, ticks_between_operations = 0;
        __asm__ volatile("rsr %0, ccount" : "=a"(last_return_tick)::"memory");
        solve(arguments, results, integer_work, work, 0);
        record.ticks = ticks_between_operations, record.operation_count = operation_count;
        semihost(CALL_WRITE, 1, &record, sizeof record);
    }
    return semihost(CALL_EXIT, 0, 0, 0);
}
