import subprocess
import sys

import numpy as np
import pytest

from mpc2c.pipeline.inputs import PipelineInput
from support.runs import PENDULUM, PROGRAM, create_project

TRACKING = PENDULUM.replace("Plant, State", "Parameter, Plant, State").replace(
    "horizon=15,",
    'horizon=15, parameters={"goal": Parameter(region=(-1, 1))}, reference={"goal": [0, 0.5]},',
)
TERMINAL = PENDULUM.replace("horizon=15", "horizon=15, terminal_constraints=lambda x: x.rate <= 0")
UNCERTAIN = PENDULUM.replace("Plant, State", "Plant, State, Uncertain").replace(
    "horizon=15,", 'horizon=15, parameters={"mass": Uncertain(1, region=(0.5, 2))},'
)


def load_source(tmp_path, text):
    return PipelineInput.from_model(create_project(tmp_path, text).model)


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        (PENDULUM, "32.7", "32.7001"),
        (PENDULUM, "200 *", "201 *"),
        (PENDULUM, "0.1 * x.rate", "0.1001 * x.rate"),
        (PENDULUM, "horizon=15", "horizon=16"),
        (PENDULUM, "horizon=15", "horizon=15, steps=300"),
        (PENDULUM, "horizon=15", "horizon=15, integrator='euler'"),
        (PENDULUM, "horizon=15", "horizon=15, substeps=2"),
        (PENDULUM, "horizon=15", "horizon=15, setpoint={'angle': 0}"),
        (PENDULUM, "horizon=15", "horizon=15, constraints=lambda x, u: [x.rate + u.torque <= 3]"),
        (TERMINAL, ", terminal_constraints=lambda x: x.rate <= 0", ""),
        (TERMINAL, "x.rate <= 0", "x.rate <= 0.1"),
        (TERMINAL, "x.rate <= 0", "x.rate == 0"),
        (PENDULUM, "dt=0.02", "dt=0.021"),
        (PENDULUM, "(-0.1, 0.1)", "(-0.1, 0.2)"),
        (PENDULUM, "limits=(-0.5, 0.5)", "limits=(-0.5, 0.4)"),
        (PENDULUM, "region=(-0.5, 0.5)", "region=(-0.5, 0.5), limits=(-2, 2)"),
        (PENDULUM, "N m", "V"),
        (TRACKING, "[0, 0.5]", "[0.5, 0]"),
        (TRACKING, "region=(-1, 1)", "region=(-1, 1), nominal=0"),
        (UNCERTAIN, "(0.5, 2)", "(0.5, 3)"),
        (UNCERTAIN, "Uncertain(1, region=(0.5, 2))", "1"),
        (PROGRAM, "x <= 1", "x <= 1.5"),
        (PROGRAM, '{"x": x}', '{"x": 2 * x}'),
        (PROGRAM, '{"x": x}', '{"x": x}, tolerance=0.02'),
        (PROGRAM, "problem =", "opti.set_initial(x, -3)\nproblem ="),
    ],
    ids=lambda text: text[-20:],
)
def test_each_declared_value_changes_the_fingerprint(tmp_path, text, old, new):
    original, changed = load_source(tmp_path, text), load_source(tmp_path, text.replace(old, new))
    assert not original.fingerprint.matches(changed.fingerprint)


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        (PENDULUM, "32.7 * sin(x.angle)", "(sin(x.angle) / 3) * 98.1"),
        (PENDULUM, "32.7", "32.700000001"),
        (PENDULUM, "+ u.torque**2", "+ u.torque**2 + (x.angle > 5) * x.angle"),
        (PROGRAM, "GAIN * a - b", "b - a * GAIN"),
    ],
    ids=["rearranged", "rounded", "outside the region", "program"],
)
def test_equivalent_expression_changes_only_the_expression_digest(tmp_path, text, old, new):
    original, changed = load_source(tmp_path, text), load_source(tmp_path, text.replace(old, new))
    assert original.fingerprint.matches(changed.fingerprint)
    assert original.expression_digest != changed.expression_digest


def test_derived_attributes_do_not_change_the_fingerprint(tmp_path):
    original, changed = load_source(tmp_path, PENDULUM), load_source(tmp_path, PENDULUM)
    vars(changed.problem).update(
        setpoint=np.ones(2), equilibrium=None, cost_scale=7.0, added="value"
    )
    assert original.fingerprint == changed.fingerprint


@pytest.mark.parametrize("text", [PENDULUM, PROGRAM], ids=["mpc", "program"])
def test_expression_digest_is_the_same_in_every_process_and_after_use(tmp_path, text):
    load_source(tmp_path, text)  # CasADi numbers the objects that it creates.
    source = load_source(tmp_path, text)
    assert source.problem.nlp.function
    script = (
        "import sys; from mpc2c.pipeline.inputs import PipelineInput;"
        "print(PipelineInput.from_model(sys.argv[1]).expression_digest)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, source.path], text=True)
    assert output.strip() == source.expression_digest
