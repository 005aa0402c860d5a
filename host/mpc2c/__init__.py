"""From a CasADi problem to a verified integer controller on an ESP32."""

from importlib import import_module
from typing import Any

# Imported on first use, so that the command line starts without CasADi or torch.
_MODULE_BY_NAME = {
    "Disturbance": "problem.plant",
    "Input": "problem.plant",
    "Measurement": "problem.plant",
    "Parameter": "problem.plant",
    "Plant": "problem.plant",
    "State": "problem.plant",
    "Uncertain": "problem.plant",
    "MPC": "problem.mpc",
    "Program": "problem.program",
    "AS5600": "rig.devices",
    "MPU6050": "rig.devices",
    "AnalogInput": "rig.devices",
    "CustomActuator": "rig.devices",
    "CustomSensor": "rig.devices",
    "Encoder": "rig.devices",
    "Motor": "rig.devices",
    "Rig": "rig.hardware",
    "load_model": "problem.load",
    "Result": "pipeline.result",
    "compare": "pipeline.comparison",
    "convert": "pipeline.api",
    "run": "pipeline.api",
    "simulate": "pipeline.api",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'mpc2c' has no attribute {name!r}")
    return getattr(import_module(f"mpc2c.{_MODULE_BY_NAME[name]}"), name)
