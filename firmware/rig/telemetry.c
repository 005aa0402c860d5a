/* A ring buffer of records. The control step overwrites the oldest and never waits for a reader. */
#include "rig/telemetry.h"

/* The next step's slot may be partly written, so it is not readable. */
#define MAX_READABLE (TELEMETRY_CAPACITY - 1)

uint32_t telemetry_get_next_step(const Telemetry *telemetry) {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    return __atomic_load_n(&telemetry->next_step, __ATOMIC_ACQUIRE);
}

void telemetry_append(Telemetry *telemetry, const TelemetryRecord *record) {
    telemetry->records[record->step % TELEMETRY_CAPACITY] = *record;
    __atomic_store_n(&telemetry->next_step, record->step + 1, __ATOMIC_RELEASE);
}

size_t telemetry_read(const Telemetry *telemetry, uint32_t first, TelemetryRecord *records,
                      size_t max_count) {
    uint32_t end = telemetry_get_next_step(telemetry);
    if ((int32_t)(end - first) < 0) return 0;
    size_t count = 0;
    for (uint32_t step = end - first > MAX_READABLE ? end - MAX_READABLE : first; step != end;
         step++) {
        if (count == max_count) break;
        records[count] = telemetry->records[step % TELEMETRY_CAPACITY];
        /* Keep the copy only if the control step did not overwrite its slot meanwhile. */
        if (telemetry_get_next_step(telemetry) - step <= MAX_READABLE) count++;
    }
    return count;
}
