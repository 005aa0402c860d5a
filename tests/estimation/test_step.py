"""`policy_step`: its specification, its overflow proof, and the exported C."""

import subprocess
from dataclasses import replace

import casadi as ca
import numpy as np
import pytest

from mpc2c.codegen.compiled import CompiledPolicy
from mpc2c.codegen.library import export
from mpc2c.errors import InputError
from mpc2c.estimation.expressions import translate_function
from mpc2c.files import write_atomically
from mpc2c.integer.builder import Affine, Precision, ProgramBuilder
from mpc2c.integer.controller import IMPOSSIBLE, IntegerController
from mpc2c.integer.network import NOT_FINITE
from mpc2c.loop.feedback import RealValuedController
from mpc2c.loop.rollout import sample_region, simulate
from mpc2c.native import find_compiler
from mpc2c.signals import Signal
from support.stateful import get_policy, get_problem

MODELS = ("delayed", "motor", "pendulum", "servo", "robot")


def sample_extreme_points(controller, shape, rng):
    """Return integer inputs of every magnitude, many of them at a limit."""
    low, high = np.array([(entry.low, entry.high) for entry in controller.integer_inputs]).T
    shape = (*shape, len(low))
    inside = rng.integers(low, high, shape) >> rng.integers(0, 16, shape)
    choices = [inside, 0.999 * low, 0.999 * high, -(2**31), 2**31 - 1]
    indices = rng.choice(len(choices), shape, p=[0.7, 0.12, 0.12, 0.03, 0.03])
    return np.choose(indices, choices).astype(np.int32)


@pytest.mark.parametrize("name", MODELS)
def test_c_matches_specification_and_keeps_the_limits(name):
    policy, rng, history = get_policy(name), np.random.default_rng(0), get_problem(name).history
    controller = IntegerController.from_json(policy.controller.to_json(), policy.integer)
    assert controller.policy_id == policy.controller.policy_id != policy.integer.policy_id
    points_q = sample_extreme_points(controller, (60, 200), rng)
    points = points_q * controller.input_steps
    points[rng.random(points.shape) < 0.02] = np.nan
    points[rng.random(points.shape) < 0.02] = -np.inf
    for suffix, sequence in (("_q", points_q), ("", points)):
        expected, actual = (getattr(c, "init" + suffix)(sequence[0]) for c in (controller, policy))
        outputs = []
        for row in sequence:
            assert all(map(np.array_equal, actual, expected, strict=True))
            state = expected[0]
            expected, actual = (
                getattr(c, "step" + suffix)(state, row) for c in (controller, policy)
            )
            outputs.append(actual[1])
    assert np.all(abs(np.array(outputs)) <= controller.outputs[0].high)
    changes = np.diff(outputs, axis=0)
    assert np.all((history.min_changes <= changes) & (changes <= history.max_changes))


@pytest.mark.parametrize("name", MODELS)
def test_integer_loop_follows_the_real_valued_one(name):
    mpc, policy = get_problem(name), get_policy(name)
    offsets = sample_region(mpc, 20, np.random.default_rng(0)) - mpc.equilibrium.input
    initial_states = mpc.equilibrium.input + 0.03 * offsets
    actual, expected = (
        simulate(mpc, controller, initial_states, 100).outputs
        for controller in (policy, RealValuedController(mpc, policy.integer))
    )
    assert abs(actual - expected).max() < 0.01 * mpc.outputs[0].high


def test_step_without_state_equals_eval():
    network = get_policy("pendulum").integer
    policy, points = CompiledPolicy(network), np.random.default_rng(0).normal(0, 60, (300, 4))
    points[::7, 1] = np.nan
    assert policy.controller.policy_id == network.policy_id
    for controller in (policy, policy.controller):
        results = controller.step(controller.init(points)[0], points)[1:]
        assert all(map(np.array_equal, results, network.evaluate(points), strict=True))


@pytest.mark.parametrize(
    ("reading", "flag"), [(np.nan, NOT_FINITE), (1e9, IMPOSSIBLE), (-40, IMPOSSIBLE)]
)
def test_rejected_measurement_gives_the_safe_output_and_spares_the_estimate(reading, flag):
    mpc, policy = get_problem("motor"), get_policy("motor")
    state, flags, errors = policy.init([[1.5]])[0], [], []

    def compute_controls(inputs):
        nonlocal state
        state, controls, new_flags = policy.step(
            state, [[reading]] if 12 <= len(flags) < 16 else inputs[:, :1]
        )
        flags.append(new_flags[0])
        errors.append(state[0, 0] * policy.integer.input_steps[0] - inputs[0, 0])
        return controls

    outputs = simulate(
        mpc, compute_controls, np.array([[1.5, 0, 0, 0]]), 30, observed=False
    ).outputs
    assert flags == [0] * 12 + [flag] * 4 + [0] * 14
    last = outputs[0, 11, 0]
    assert abs(last) > 1
    expected = [np.sign(last) * max(0, abs(last) - 3), 0, 0, 0]
    assert outputs[0, 12:16, 0] == pytest.approx(expected, abs=1e-3)
    assert abs(np.array(errors)).max() < 1e-3


def test_proof_rejects_a_sum_or_a_store_that_may_overflow():
    controller = get_policy("motor").controller
    operations = controller.step_operations
    stored = operations[
        next(o for o in operations if o.constants == (5,) and o.kind == "store").operands[0]
    ]
    scaled = next(o for o in operations if o.kind == "sum" and len(o.operands) > 1)
    for old, constants in (
        (stored, (-(2**31), 2**31 - 1)),
        (scaled, (2**31 - 1, *scaled.constants[1:])),
    ):
        changed = tuple(o._replace(constants=constants) if o is old else o for o in operations)
        with pytest.raises(OverflowError):
            replace(controller, step_operations=changed).prove_no_overflow()


def test_sum_has_the_requested_precision_and_true_bounds_for_any_gains():
    rng = np.random.default_rng(0)
    points_q = np.r_[rng.integers(-(2**28), 2**28, (50, 2)), 2**28 * rng.choice([-1, 1], (20, 2))]
    for _ in range(200):
        gains = rng.choice([0.55, 0.97, 1.4, 3.6, 15.7], 2) * rng.uniform(0.95, 1.05, 2) * [1, -1]
        precision, builder = Precision(10 ** rng.uniform(0, 5)), ProgramBuilder([])
        quantity = Affine(7, dict(zip(read_two_inputs(builder), gains.tolist(), strict=True)))
        limits = -(2**31), 2**31 - 1
        ((index, step),) = builder.saturate(quantity, 1, limits, precision).coefficients.items()
        errors = run_program(builder, index, points_q) * step - (7 + points_q @ gains).clip(*limits)
        assert abs(errors).max() <= 3 * precision.absolute + 8 * step


def test_controller_of_another_network_is_refused():
    with pytest.raises(InputError, match="quantize it again"):
        IntegerController.from_json(
            get_policy("motor").controller.to_json(), get_policy("servo").integer
        )


def read_two_inputs(builder):
    inputs = [builder.append("input", (), index) for index in (0, 1)]
    return [builder.append("clamp", (index,), -(2**28), 2**28) for index in inputs]


def run_program(builder, index, points_q):
    """Return the value of operation `index` at each row of two inputs."""
    builder.append("store", (index,), 0)
    controller = replace(
        get_policy("motor").controller,
        inputs=(Signal("a"), Signal("b")),
        init_operations=builder.finish(),
        tables=tuple(builder.tables),
    )
    return controller.init_q(points_q)[0][:, 0].astype(float)


def evaluate_in_integers(expression, points):
    """Evaluate a function of two variables, each within [-4, 4]."""
    x, builder = ca.SX.sym("x", 2), ProgramBuilder([])
    arguments = [Affine(0, {index: 2.0**-26}) for index in read_two_inputs(builder)]
    function = ca.Function("f", [x], [expression(x[0], x[1])])
    index, step = builder.normalize(*translate_function(builder, function, arguments, points))
    return run_program(builder, index, np.rint(points * 2**26)) * step, function(points.T).full()[0]


@pytest.mark.parametrize(
    "expression",
    [
        lambda a, b: 0.37 * a - 1.02 * b + 350,
        lambda a, b: a * b**2 - a**3,
        lambda a, b: ca.sin(3 * a) * ca.cos(a - b),
        lambda a, b: a / (2 + ca.cos(b) ** 2),
        lambda a, b: ca.sqrt(a + 5) + ca.exp(-b) + ca.tanh(4 * a) + (b + 4) ** 1.7,
        lambda a, b: ca.fabs(a) * a + ca.fmin(a, b) - ca.fmax(b, 1),
    ],
)
def test_expression_is_accurate_in_integers(expression):
    actual, expected = evaluate_in_integers(
        expression, np.random.default_rng(0).uniform(-3, 3, (500, 2))
    )
    assert abs(actual - expected).max() < 3e-4 * np.ptp(expected)


def test_pole_in_the_range_of_a_table_is_refused():
    with pytest.raises(InputError, match="cannot tabulate 'inv'"):
        evaluate_in_integers(lambda a, b: a / b, np.random.default_rng(0).uniform(-3, 3, (500, 2)))


MOTOR_PROGRAM = r"""
#include <math.h>
#include <stdio.h>
#include "policy.h"

/* Prints the largest final angle in counts, the largest change of the output, and the flags. */
int main(void) {
    const double count = 2 * 3.14159265358979 / 4096, inertia = 1.15 * 5e-4;
    double worst_angle = 0, worst_change = 0;
    int flags = 0;
    for (int trial = 0; trial < 9 * 5; trial++) {
        double load = 0.005 * (trial % 9 - 4), angle = 0.5 * (trial / 9 - 2), speed = -2 * angle;
        float reading = (float)(count * round(angle / count)), voltage = 0, next;
        policy_state_t state;
        flags |= policy_init(&state, &reading);
        for (int step = 0; step < 600; step++) {
            flags |= policy_step(&state, &reading, &next);
            for (int i = 0; i < 50; i++) {
                speed += 2e-4 * (0.02 * voltage - 2e-3 * speed - load) / inertia;
                angle += 2e-4 * speed;
            }
            worst_change = fmax(worst_change, fabs((double)next - voltage));
            if (step > 200) worst_angle = fmax(worst_angle, fabs(angle) / count);
            voltage = next;
            reading = (float)(count * round(angle / count));
        }
    }
    printf("%.9g %.9g %d\n", worst_angle, worst_change, flags);
    return 0;
}
"""


def test_exported_c_holds_a_separate_plant_within_two_counts(tmp_path):
    policy = get_policy("motor")
    for path, text in (
        export(policy.integer, "policy", policy.controller) | {"main.c": MOTOR_PROGRAM}
    ).items():
        write_atomically(tmp_path / path, text)
    flags = "-std=c99 -Wall -Wextra -pedantic -Werror -fsanitize=undefined -fno-sanitize-recover"
    subprocess.run(
        [*find_compiler(), *flags.split(), "main.c", "policy.c", "-lm"], cwd=tmp_path, check=True
    )
    angle, change, flags = map(float, subprocess.check_output([tmp_path / "a.out"]).split())
    assert angle < 2
    assert 2.99 < change <= 3
    assert flags == 0
