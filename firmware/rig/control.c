/* One control step: raw readings in, duty out. The same code runs real and simulated rigs. */
#include "rig/control.h"

#include "core/board.h"
#include "core/controller.h"
#include "rig/motor.h"

#define PARAMETER_COUNT (INPUT_COUNT - STATE_COUNT)

Control live_control;

static void copy_command_values(Command *destination, const Command *command) {
    if (command->flags & COMMAND_FLAG_FOLLOW) {
        __builtin_memcpy(destination->inputs, command->inputs, sizeof destination->inputs);
    }
    if (command->flags & COMMAND_FLAG_JOG) {
        __builtin_memcpy(destination->outputs, command->outputs, sizeof destination->outputs);
    }
}

void control_post_command(Control *control, const Command *command) {
    board_lock();
    control->pending_command.flags |= command->flags;
    copy_command_values(&control->pending_command, command);
    control->has_pending_command = true;
    board_unlock();
}

/* Returns whether a command has arrived since the last step. */
static bool take_pending_command(Control *control) {
    board_lock();
    bool was_pending = control->has_pending_command;
    control->active_command.flags = control->pending_command.flags;
    copy_command_values(&control->active_command, &control->pending_command);
    control->pending_command.flags = 0;
    control->has_pending_command = false;
    board_unlock();
    return was_pending;
}

/* Returns a sensor's fault, or FAULT_NONE. */
static Fault fill_measurements(Control *control, const SensorReading *reading, int32_t *inputs) {
    int32_t counters[ENCODER_COUNT];
    __builtin_memcpy(counters, reading->counts, sizeof counters);
    Fault fault = sensors_decode(&control->sensors, reading, control->estimator.axes, counters);
    estimator_update(&control->estimator, counters, control->efforts, inputs);
    sensors_write_inputs(&control->sensors, inputs);
    return fault;
}

static void fill_reference(const Control *control, int32_t *inputs) {
    const Supervisor *supervisor = &control->supervisor;
    uint32_t row = supervisor->drive == DRIVE_STATE_RUNNING ? supervisor->driven_steps : 0;
    if (row >= rig.reference_row_count) row = rig.reference_row_count - 1;
    const int32_t *values = supervisor->follows_host ? control->active_command.inputs + STATE_COUNT
                                                     : rig.reference + row * PARAMETER_COUNT;
    for (int p = 0; p < PARAMETER_COUNT; p++) inputs[STATE_COUNT + p] = values[p];
}

/* Returns the network's inputs. A controller's state assumes that its outputs were applied, so it
 * starts afresh from the measurements at each step until the first one after arming. */
static const int32_t *run_controller(Control *control, TelemetryRecord *record,
                                     Evaluation *evaluation) {
    bool is_running = control->supervisor.drive == DRIVE_STATE_RUNNING;
#if STATE_WORDS
    PolicyState *state = &control->policy_state;
    if (!is_running || !control->supervisor.driven_steps) controller.init(state, record->inputs);
    if (is_running) board_evaluate(state, record->inputs, evaluation);
    __builtin_memcpy(record->estimates, state->estimate, sizeof record->estimates);
    return record->estimates;
#else
    if (is_running) board_evaluate(NULL, record->inputs, evaluation);
    return record->inputs;
#endif
}

static void fill_outputs(Control *control, const Evaluation *evaluation, TelemetryRecord *record) {
    DriveState drive = control->supervisor.drive;
    const int32_t *outputs =
        drive == DRIVE_STATE_JOGGING ? control->active_command.outputs : evaluation->outputs;
    for (int m = 0; m < OUTPUT_COUNT; m++) {
        record->outputs[m] = drive ? outputs[m] : 0;
        control->efforts[m] = motor_compute_effort(&rig.motors[m], record->outputs[m]);
        record->duty[m] = motor_compute_duty(&rig.motors[m], control->efforts[m]);
        record->direction[m] = motor_compute_direction(&rig.motors[m], control->efforts[m]);
    }
}

void control_run_step(Control *control, const SensorReading *reading, TelemetryRecord *record) {
    Supervisor *supervisor = &control->supervisor;
    bool command_received = take_pending_command(control);
    supervisor_apply_command(supervisor, control->active_command.flags, reading->button);

    Fault sensor_fault = fill_measurements(control, reading, record->inputs);
    fill_reference(control, record->inputs);
    Evaluation evaluation = {0};
    const int32_t *network_inputs = run_controller(control, record, &evaluation);

    record->step = control->telemetry.next_step;
    StepStatus status = {
        .command_received = command_received,
        .out_of_domain = evaluation.flags != 0,
        .sensor_fault = sensor_fault,
        .alarms = reading->alarms | (controller.intact() ? 0 : ALARM_FLAG_WEIGHTS),
        .interval_us = record->step ? reading->time_us - control->previous_time_us : 0,
        .axes = control->estimator.axes,
        .inputs = network_inputs,
        .efforts = control->efforts,
    };
    supervisor_check_faults(supervisor, &status);
    control->previous_time_us = reading->time_us;

    fill_outputs(control, &evaluation, record);
    record->drive = supervisor->drive;
    record->fault = supervisor->fault;
}
