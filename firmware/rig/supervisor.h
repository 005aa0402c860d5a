/* Decides, each period, whether the motors may run. All zeros is the state at boot: off. */
#pragma once

#include "rig/frozen_encoder.h"

typedef struct {
    DriveState drive;
    Fault fault;      /* the first fault, latched until it is cleared */
    bool host_driven; /* the host armed the rig or set its reference, so the link timeout applies */
    bool follows_host; /* the reference is the host's, not the table's */
    uint32_t driven_steps, steps_since_command, out_of_domain_steps;
    FrozenEncoderDetector detectors[ENCODER_COUNT];
    uint32_t pressed_steps, released_steps;
    bool button_ready; /* released for the debounce time, so the next press is a new one */
} Supervisor;

/* One control step's inputs to the fault checks. */
typedef struct {
    bool command_received, out_of_domain;
    Fault sensor_fault;
    uint32_t alarms, interval_us;
    const Axis *axes;
    const int32_t *inputs;  /* the network's: a controller with a state estimates them */
    const int32_t *efforts; /* applied since the last step */
} StepStatus;

/* Call before the controller runs. */
void supervisor_apply_command(Supervisor *supervisor, uint32_t flags, bool button);

/* Call after the controller runs and before its output is applied. */
void supervisor_check_faults(Supervisor *supervisor, const StepStatus *status);
