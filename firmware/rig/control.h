/* One control step: raw readings in, duty out. The same code runs real and simulated rigs. */
#pragma once

#include "core/controller.h"
#include "rig/sensors.h"
#include "rig/supervisor.h"
#include "rig/telemetry.h"

typedef struct {
    Command pending_command; /* written by the link and cleared by the step, under board_lock */
    bool has_pending_command;
    Command active_command; /* the values of the last FOLLOW and JOG */
    SensorState sensors;
    Estimator estimator;
    PolicyState policy_state;
    Supervisor supervisor;
    Telemetry telemetry;
    int32_t efforts[OUTPUT_COUNT];
    uint32_t previous_time_us;
} Control;

/* The instance that the board's timer steps, and the only one that drives pins. */
extern Control live_control;

void control_post_command(Control *control, const Command *command);

/* The caller applies the record's duty and direction, and then appends it to the telemetry. */
void control_run_step(Control *control, const SensorReading *reading, TelemetryRecord *record);
