/* Handlers for the requests that require a rig. */
#include "rig/requests.h"

#include "rig/control.h"

static Control simulated_control;
static Control *selected_control;

void rig_begin_session(void) { selected_control = &live_control; }

bool rig_is_driving(void) { return live_control.supervisor.drive != DRIVE_STATE_OFF; }

static ErrorCode handle_command(Transaction *transaction) {
    if (transaction->request_words != WORD_COUNT(Command)) return ERROR_CODE_MALFORMED;
    control_post_command(selected_control, transaction->request->command);
    transaction->reply->command[0].value = telemetry_get_next_step(&selected_control->telemetry);
    transaction->reply_words = WORD_COUNT(Word);
    return ERROR_CODE_NONE;
}

static ErrorCode handle_telemetry(Transaction *transaction) {
    const IndexRange *range = transaction->request->telemetry;
    if (transaction->request_words != WORD_COUNT(IndexRange)) return ERROR_CODE_MALFORMED;
    size_t max_count =
        range->count < MAX_ITEMS(TelemetryRecord) ? range->count : MAX_ITEMS(TelemetryRecord);
    TelemetryRecord *records = transaction->reply->telemetry;
    size_t count = telemetry_read(&selected_control->telemetry, range->first, records, max_count);
    transaction->reply_words = count * WORD_COUNT(TelemetryRecord);
    return ERROR_CODE_NONE;
}

static ErrorCode handle_simulate(void) {
    if (rig_is_driving()) return ERROR_CODE_MOTOR_RUNNING;
    __builtin_memset(&simulated_control, 0, sizeof simulated_control);
    selected_control = &simulated_control;
    return ERROR_CODE_NONE;
}

static ErrorCode handle_step(Transaction *transaction) {
    if (transaction->request_words != WORD_COUNT(SensorReading)) return ERROR_CODE_MALFORMED;
    if (selected_control != &simulated_control) return ERROR_CODE_MALFORMED;
    control_run_step(&simulated_control, transaction->request->step, transaction->reply->step);
    telemetry_append(&simulated_control.telemetry, transaction->reply->step);
    transaction->reply_words = WORD_COUNT(TelemetryRecord);
    return ERROR_CODE_NONE;
}

ErrorCode rig_handle_request(Transaction *transaction) {
    switch (transaction->kind) {
    case MESSAGE_KIND_COMMAND: return handle_command(transaction);
    case MESSAGE_KIND_TELEMETRY: return handle_telemetry(transaction);
    case MESSAGE_KIND_SIMULATE: return handle_simulate();
    case MESSAGE_KIND_STEP: return handle_step(transaction);
    default: return ERROR_CODE_MALFORMED;
    }
}
