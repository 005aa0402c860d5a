/* A ring buffer of records. The control step overwrites the oldest and never waits for a reader. */
#pragma once

#include <stddef.h>

#include "generated/protocol.h"

#define TELEMETRY_CAPACITY 64u

typedef struct {
    TelemetryRecord records[TELEMETRY_CAPACITY];
    uint32_t next_step;
} Telemetry;

uint32_t telemetry_get_next_step(const Telemetry *telemetry);

void telemetry_append(Telemetry *telemetry, const TelemetryRecord *record);

/* Copies up to `max_count` records from step `first` on. A gap in `step` marks dropped records. */
size_t telemetry_read(const Telemetry *telemetry, uint32_t first, TelemetryRecord *records,
                      size_t max_count);
