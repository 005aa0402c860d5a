"""Plants that try to fool the verdict, with their true steady states in closed form.

Each `dynamics` is plain arithmetic, so that it serves both CasADi and an independent simulation.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from mpc2c import MPC, Input, Parameter, Plant, State


@dataclass(frozen=True)
class Case:
    dynamics: Callable
    states: dict
    inputs: dict
    settings: dict
    duration_s: float
    """Many times the slowest time constant."""
    steady_state: Callable = lambda p: {}
    """From the parameters to the expected value of each state that must settle."""
    failure: str | None = None
    """Text that the reason must hold, if the run must fail."""
    parameters: dict = field(default_factory=dict)
    substeps: int = 4

    def build_mpc(self):
        plant = Plant(self.dynamics, self.states, self.inputs, self.parameters)
        return MPC(plant, **self.settings)

    def simulate(self, controller, mpc, points, duration_s):
        """Integrate by the 3/8 rule, which the package does not use. Return every sampled point."""
        names, state_count = [signal.name for signal in mpc.inputs], len(self.states)
        step_s, history = mpc.dt / self.substeps, [points]

        def compute_derivative(points, controls):
            values = SimpleNamespace(**dict(zip(names, points.T, strict=True)))
            u = SimpleNamespace(**dict(zip(self.inputs, controls.T, strict=True)))
            derivative, result = self.dynamics(values, u, values), np.zeros_like(points)
            for index in range(state_count):
                result[:, index] = derivative[names[index]]
            return step_s * result

        for _ in range(round(duration_s / mpc.dt)):
            controls = controller(points)
            for _ in range(self.substeps):
                k1 = compute_derivative(points, controls)
                k2 = compute_derivative(points + k1 / 3, controls)
                k3 = compute_derivative(points - k1 / 3 + k2, controls)
                k4 = compute_derivative(points + k1 - k2 + k3, controls)
                points = points + (k1 + 3 * k2 + 3 * k3 + k4) / 8
            history.append(points)
        return np.array(history)


def span(half_width, center=0.0, **settings):
    return State(region=(center - half_width, center + half_width), **settings)


def limit(half_range):
    return Input(limits=(-half_range, half_range))


CASES = {
    "nanometer_stage": Case(
        lambda x, u, p: {"gap": x.speed, "speed": 1e-2 * u.volts - 1e6 * x.gap - 100 * x.speed},
        {"gap": span(1e-7), "speed": span(1e-4)},
        {"volts": limit(100)},
        {"dt": 2e-4, "horizon": 15, "cost": lambda x, u: 1e14 * x.gap**2 + 1e-3 * u.volts**2},
        duration_s=0.3,
        steady_state=lambda p: {"gap": 0, "speed": 0},
    ),
    "undeclared_setpoint_far_from_zero": Case(
        lambda x, u, p: {"pressure": 40 * u.flow - 0.1 * (x.pressure - 101_000)},
        {"pressure": span(60, 101_340)},
        {"flow": Input(limits=(0, 2))},
        {"dt": 0.1, "horizon": 15, "cost": lambda x, u: (x.pressure - 101_325) ** 2},
        duration_s=100,
        steady_state=lambda p: {"pressure": 101_325},
    ),
    "barely_damped_oscillator": Case(
        lambda x, u, p: {"position": x.speed, "speed": u.force - 9 * x.position},
        {"position": span(1), "speed": span(3)},
        {"force": limit(5)},
        {"dt": 0.05, "horizon": 10, "cost": lambda x, u: 0.3 * x.speed**2 + u.force**2},
        duration_s=400,
        steady_state=lambda p: {"position": 0, "speed": 0},
        substeps=2,
    ),
    "free_position": Case(
        lambda x, u, p: {"position": x.speed, "speed": u.force},
        {"position": span(1), "speed": span(1)},
        {"force": limit(3)},
        {"dt": 0.05, "horizon": 10, "cost": lambda x, u: x.speed**2 + 0.05 * u.force**2},
        duration_s=200,
        steady_state=lambda p: {"speed": 0},
        substeps=1,
    ),
    "speed_loop_with_turning_angle": Case(
        lambda x, u, p: {"angle": x.speed, "speed": 30 * u.volts - 2 * x.speed},
        {"angle": State(periodic=True), "speed": span(50)},
        {"volts": limit(6)},
        {
            "dt": 0.02,
            "horizon": 10,
            "cost": lambda x, u, p: (x.speed - p.goal) ** 2 + (u.volts - p.goal / 15) ** 2,
            "parameters": {"goal": Parameter(region=(-40, 40), tracks="speed")},
        },
        duration_s=20,
        steady_state=lambda p: {"speed": p.goal},
        substeps=1,
    ),
    "economic_cost": Case(
        # At rest the cost is feed^2 - feed, which is least at 1/2.
        lambda x, u, p: {"product": u.feed - x.product},
        {"product": span(0.5, 0.7)},
        {"feed": Input(limits=(0, 2))},
        {
            "dt": 0.2,
            "horizon": 40,
            "cost": lambda x, u: u.feed**2 - x.product,
        },
        duration_s=100,
        steady_state=lambda p: {"product": 0.5},
    ),
    "rest_on_a_limit": Case(
        lambda x, u, p: {"level": u.flow - 0.5 * x.level},
        {"level": State(region=(0.2, 1.4), limits=(0, 1.5))},
        {"flow": Input(limits=(0, 2))},
        {"dt": 0.2, "horizon": 20, "cost": lambda x, u: (x.level - 3) ** 2 + 0.1 * u.flow**2},
        duration_s=100,
        steady_state=lambda p: {"level": 1.5},
    ),
    "slow_and_fast_modes": Case(
        lambda x, u, p: {
            "heat": 0.2 * (x.current - x.heat),
            "current": 300 * (u.volts - x.current),
        },
        {"heat": span(1), "current": span(1)},
        {"volts": limit(2)},
        {
            "dt": 0.005,
            "horizon": 10,
            "cost": lambda x, u: 20 * x.heat**2 + x.current**2 + u.volts**2,
        },
        duration_s=60,
        steady_state=lambda p: {"heat": 0, "current": 0},
        substeps=2,
    ),
    "redundant_inputs": Case(
        # Least effort splits the holding input 4 to 1, which the second state shows.
        lambda x, u, p: {"level": u.main + u.spare - x.level, "wear": u.spare - x.wear},
        {"level": span(0.5, 1), "wear": span(0.3, 0.3)},
        {"main": Input(limits=(0, 2)), "spare": Input(limits=(0, 2))},
        {
            "dt": 0.1,
            "horizon": 15,
            "cost": lambda x, u: 50 * (x.level - 1) ** 2 + 0.01 * (u.main**2 + 4 * u.spare**2),
            "setpoint": {"level": 1},
        },
        duration_s=60,
        steady_state=lambda p: {"level": 1, "wear": 0.2},
    ),
    "offset_that_depends_on_a_load": Case(
        # Over a long horizon the loop rests where x^2 + (x + load)^2 is least.
        lambda x, u, p: {"speed": u.torque - p.load - x.speed},
        {"speed": span(1)},
        {"torque": limit(2)},
        {"dt": 0.1, "horizon": 50, "cost": lambda x, u: x.speed**2 + u.torque**2},
        parameters={"load": Parameter(region=(-1, 1))},
        duration_s=40,
        steady_state=lambda p: {"speed": -p.load / 2},
    ),
    "reference_that_omits_a_parameter_range": Case(
        lambda x, u, p: {"speed": u.torque - p.drag * x.speed**2},
        {"speed": span(0.6, 1)},
        {"torque": Input(limits=(-1, 4))},
        {
            "dt": 0.1,
            "horizon": 10,
            "cost": lambda x, u, p: (x.speed - p.goal) ** 2 + (u.torque - p.drag * p.goal**2) ** 2,
            "parameters": {"goal": Parameter(region=(0.6, 1.4), tracks="speed")},
            "reference": {"goal": [0.8] * 20 + [1.2] * 20, "drag": [1.0] * 40},
        },
        parameters={"drag": Parameter(region=(0.5, 1.5))},
        duration_s=40,
        steady_state=lambda p: {"speed": p.goal},
    ),
    "weak_actuator": Case(
        # The input cannot return the state from beyond 1, which is a sixth of the region.
        lambda x, u, p: {"tilt": 2 * x.tilt + u.push},
        {"tilt": span(1.2)},
        {"push": limit(2)},
        {"dt": 0.05, "horizon": 30, "cost": lambda x, u: 5 * x.tilt**2 + u.push**2},
        duration_s=30,
        steady_state=lambda p: {"tilt": 0},
    ),
    "slow_instability": Case(
        lambda x, u, p: {"gap": 0.3 * x.gap + 0.02 * x.flux, "flux": 100 * (u.volts - x.flux)},
        {"gap": span(1), "flux": span(1)},
        {"volts": limit(50)},
        {"dt": 0.002, "horizon": 8, "cost": lambda x, u: x.gap**2 + x.flux**2 + u.volts**2},
        duration_s=20,
        failure="a mode in gap grows at 0.3/s",
    ),
    "unstable_state_outside_the_cost": Case(
        lambda x, u, p: {"speed": u.force - x.speed, "heat": 0.01 * x.heat + 0.01 * x.speed},
        {"speed": span(1), "heat": span(1)},
        {"force": limit(3)},
        {"dt": 0.02, "horizon": 10, "cost": lambda x, u: x.speed**2 + 0.1 * u.force**2},
        duration_s=400,
        failure="a mode in heat grows at 0.01/s",
    ),
    "unstable_at_one_end_of_a_parameter": Case(
        lambda x, u, p: {"gap": p.pole * x.gap + 0.05 * u.volts},
        {"gap": span(1)},
        {"volts": limit(50)},
        {"dt": 0.01, "horizon": 10, "cost": lambda x, u: x.gap**2 + u.volts**2},
        parameters={"pole": Parameter(region=(-1, 0.1))},
        duration_s=60,
        failure="unstable on the plant at pole = 0.1",
    ),
    "coarse_euler_step": Case(
        lambda x, u, p: {"position": x.speed, "speed": u.force - 900 * x.position - x.speed},
        {"position": span(0.01), "speed": span(0.3)},
        {"force": limit(50)},
        {
            "dt": 0.04,
            "horizon": 10,
            "cost": lambda x, u: 1e4 * x.position**2 + 0.1 * x.speed**2 + 1e-5 * u.force**2,
            "integrator": "euler",
        },
        duration_s=20,
        failure='integrator ("euler", substeps=1)',
    ),
}
