/* Decides, each period, whether the motors may run. */
#include "rig/supervisor.h"

#include "rig/arithmetic.h"

static void stop_motors(Supervisor *supervisor) {
    supervisor->drive = DRIVE_STATE_OFF;
    supervisor->host_driven = supervisor->follows_host = false;
}

static void start_motors(Supervisor *supervisor, DriveState drive) {
    if (supervisor->fault || supervisor->drive) return;
    supervisor->drive = drive;
    supervisor->driven_steps = supervisor->steps_since_command = supervisor->out_of_domain_steps =
        0;
    for (int e = 0; e < ENCODER_COUNT; e++) {
        supervisor->detectors[e] =
            (FrozenEncoderDetector){.last_position = supervisor->detectors[e].last_position};
    }
}

/* Any press stops the motors immediately. Arming or clearing needs a debounced release and press,
 * so that a button stuck from boot, or a glitch, arms nothing. */
static void handle_button(Supervisor *supervisor, bool pressed) {
    supervisor->pressed_steps = pressed ? supervisor->pressed_steps + 1 : 0;
    supervisor->released_steps = pressed ? 0 : supervisor->released_steps + 1;
    if (supervisor->released_steps >= rig.debounce_steps) supervisor->button_ready = true;
    if (!pressed) return;
    if (supervisor->drive && (supervisor->button_ready || supervisor->host_driven)) {
        stop_motors(supervisor);
        supervisor->button_ready = false;
    } else if (supervisor->button_ready && supervisor->pressed_steps >= rig.debounce_steps) {
        supervisor->host_driven = supervisor->follows_host = false;
        start_motors(supervisor, DRIVE_STATE_RUNNING);
        supervisor->fault = FAULT_NONE; /* after a fault this press only clears, the next arms */
        supervisor->button_ready = false;
    }
}

/* Flags that arrive within one period apply in this order, so STOP takes precedence. */
void supervisor_apply_command(Supervisor *supervisor, uint32_t flags, bool button) {
    if (flags & COMMAND_FLAG_CLEAR) supervisor->fault = FAULT_NONE;
    if (!supervisor->drive) supervisor->follows_host = false;
    if (flags & COMMAND_FLAG_FOLLOW) supervisor->follows_host = true;
    if (flags & COMMAND_FLAG_ARM) start_motors(supervisor, DRIVE_STATE_RUNNING);
    if (flags & COMMAND_FLAG_JOG) start_motors(supervisor, DRIVE_STATE_JOGGING);
    if (flags & (COMMAND_FLAG_FOLLOW | COMMAND_FLAG_ARM | COMMAND_FLAG_JOG)) {
        supervisor->host_driven = true;
    }
    handle_button(supervisor, button);
    if (flags & COMMAND_FLAG_STOP) stop_motors(supervisor);
    if (supervisor->drive == DRIVE_STATE_JOGGING && supervisor->driven_steps >= rig.jog_steps) {
        stop_motors(supervisor);
    }
}

static bool is_link_lost(Supervisor *supervisor, const StepStatus *status) {
    bool is_silent = supervisor->host_driven && !status->command_received;
    supervisor->steps_since_command = is_silent ? supervisor->steps_since_command + 1 : 0;
    return supervisor->steps_since_command >= rig.link_timeout_steps;
}

static bool is_step_late(const StepStatus *status) {
    return status->interval_us > rig.period_us + rig.period_us / 2;
}

static bool is_any_encoder_overspeed(const StepStatus *status) {
    for (int e = 0; e < ENCODER_COUNT; e++) {
        if (absolute_value(status->axes[e].count_delta) > rig.encoders[e].max_counts_per_step) {
            return true;
        }
    }
    return false;
}

static bool is_any_encoder_frozen(Supervisor *supervisor, const StepStatus *status) {
    for (int e = 0; e < ENCODER_COUNT; e++) {
        FrozenEncoderDetector *detector = &supervisor->detectors[e];
        if (is_encoder_frozen(detector, e, status->axes, status->inputs, status->efforts)) {
            return true;
        }
    }
    return false;
}

static bool has_domain_timed_out(Supervisor *supervisor, const StepStatus *status) {
    supervisor->out_of_domain_steps =
        status->out_of_domain ? supervisor->out_of_domain_steps + 1 : 0;
    return supervisor->out_of_domain_steps >= rig.domain_timeout_steps;
}

/* A broken sensor is reported at once, but an idle rig may be moved out of a sensor's range. */
static bool is_sensor_faulty(const Supervisor *supervisor, const StepStatus *status) {
    if (status->sensor_fault == FAULT_SENSOR_OUT_OF_RANGE) return supervisor->drive;
    return status->sensor_fault;
}

static Fault find_fault(Supervisor *supervisor, const StepStatus *status) {
    if (status->alarms & ALARM_FLAG_WEIGHTS) return FAULT_DAMAGED_WEIGHTS;
    if (is_sensor_faulty(supervisor, status)) return status->sensor_fault;
    if (!supervisor->drive) return FAULT_NONE;
    if (status->alarms & ALARM_FLAG_OVERRUN) return FAULT_MISSED_DEADLINE;
    if (is_step_late(status)) return FAULT_MISSED_DEADLINE;
    if (is_any_encoder_overspeed(status)) return FAULT_IMPOSSIBLE_ENCODER;
    if (is_any_encoder_frozen(supervisor, status)) return FAULT_FROZEN_ENCODER;
    if (has_domain_timed_out(supervisor, status)) return FAULT_OUT_OF_DOMAIN;
    if (is_link_lost(supervisor, status)) return FAULT_LINK_LOST;
    return FAULT_NONE;
}

void supervisor_check_faults(Supervisor *supervisor, const StepStatus *status) {
    if (!supervisor->fault) supervisor->fault = find_fault(supervisor, status);
    if (supervisor->fault) stop_motors(supervisor);
    if (supervisor->driven_steps < UINT32_MAX) supervisor->driven_steps++;
}
