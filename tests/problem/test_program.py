import pickle

import casadi as ca
import numpy as np
import pytest

from mpc2c import Program
from mpc2c.errors import InputError
from mpc2c.problem.load import load_model
from mpc2c.solve.program import ProgramSolver


def make_projection_opti():
    opti = ca.Opti()
    x, d = opti.variable(2), opti.parameter(2)
    opti.minimize(ca.sumsqr(x - d))
    return opti, x, d


def test_names_are_recovered_from_source():
    opti = ca.Opti()
    flow, spare = opti.variable(2), opti.variable()
    demand, price = opti.parameter(), opti.parameter()
    opti.set_value(price, 3)
    opti.minimize(ca.sumsqr(flow) + price * spare**2)
    balance = flow[0] + flow[1] + spare == demand
    opti.subject_to(balance)
    opti.subject_to(opti.bounded(0, flow, 4))
    opti.subject_to([spare >= 0, spare <= 2 * flow[0]])
    for k in range(2):
        opti.subject_to(flow[k] ** 2 <= 20)
    nlp = Program(opti, {"demand": (demand, (1, 5), "l/s")}, {"main": (flow[0], "l/s")}).nlp

    assert nlp.variables == ("main", "flow[1]", "spare")
    assert nlp.constants == {"price": 3}
    assert nlp.equalities == ("balance",)
    assert set(nlp.inequalities) == {
        *(f"opti.bounded(0, flow, 4) [{i}] ({s})" for i in (0, 1) for s in ("lower", "upper")),
        "spare >= 0",
        "spare <= 2 * flow[0]",
        "flow[k] ** 2 <= 20 #1",
        "flow[k] ** 2 <= 20 #2",
    }
    (output,), (input_signal,) = nlp.outputs, nlp.inputs
    assert (output.unit, output.low, output.high) == ("l/s", 0, 4)
    assert (input_signal.unit, input_signal.low, input_signal.high) == ("l/s", 1, 5)


def test_explicit_names_and_constants_are_used():
    opti, x, d = make_projection_opti()
    limit = opti.parameter()
    opti.subject_to(cap := x[1] <= limit)
    problem = Program(
        opti,
        {"d": (d, (0, 1))},
        {"sum": x[0] + x[1]},
        constants={"top": (limit, 0.5)},
        names={"position": x, "ceiling": cap},
    )
    assert problem.nlp.variables == ("position[0]", "position[1]")
    assert (problem.nlp.inequalities, problem.nlp.constants) == (("ceiling",), {"top": 0.5})
    assert ProgramSolver(problem.nlp).solve([[0.25, 1]]).outputs[0] == pytest.approx([0.75])


def test_matrix_slice_and_constant_entries_keep_their_order():
    opti = ca.Opti()
    x, a = opti.variable(2, 2), opti.parameter(2, 2)
    mixed, fixed = opti.parameter(3), opti.parameter(2, 2)
    opti.set_value(mixed, [0, 7, 0])
    opti.set_value(fixed, np.array([[1, 2], [3, 4]]))
    opti.minimize(ca.sumsqr(x - a - fixed - mixed[0] * mixed[1] - 100 * mixed[2]))
    ranges = [(0, 1), (1, 2), (2, 3), (3, 4)]
    inputs = {"last": (mixed[2], (0, 1)), "a": (a, ranges), "first": (mixed[0], (0, 1))}
    problem = Program(opti, inputs, {"x": x})

    names = ["last", "a[0,0]", "a[1,0]", "a[0,1]", "a[1,1]", "first"]
    assert [signal.name for signal in problem.inputs] == names
    assert [(signal.low, signal.high) for signal in problem.inputs[1:5]] == ranges
    solver = pickle.loads(pickle.dumps(ProgramSolver(problem.nlp)))
    outputs = solver.solve([[0.5, 0, 1, 2, 3, 1]]).outputs[0]
    assert outputs == pytest.approx(57 + np.array([0 + 1, 1 + 3, 2 + 2, 3 + 4]))


@pytest.mark.parametrize("d_value", [(-3, 0.5), (3, -2), (0.2, 2)])
def test_multipliers_match_opti_dual(d_value):
    opti, x, d = make_projection_opti()
    y = opti.variable()
    opti.minimize(ca.sumsqr(x - d) + (y - 1) ** 2)
    constraints = [opti.bounded(-1, x[0], 1), y == x[0] * 0.5, opti.bounded(y - 1, x[1], y + 1)]
    opti.subject_to(constraints)
    outputs = {"x": x} | {
        f"m{i}": opti.dual(constraint) for i, constraint in enumerate(constraints)
    }
    problem = Program(opti, {"d": (d, (-3, 3))}, outputs)

    opti.set_value(d, d_value)
    opti.solver("ipopt", {"print_time": False}, {"print_level": 0, "sb": "yes", "tol": 1e-12})
    expected = opti.solve().value(ca.veccat(*outputs.values()))
    actual = ProgramSolver(problem.nlp).solve([d_value]).outputs[0]
    assert actual == pytest.approx(expected, abs=1e-5)


def test_program_with_interpolant_is_solved():
    opti, x, d = make_projection_opti()
    grid = np.linspace(-3, 3, 13)
    table = ca.interpolant("table", "bspline", [grid], grid**2)
    opti.minimize(ca.sumsqr(x - d) + table(x[0]))
    opti.subject_to(opti.bounded(-2, x, 2))
    problem = Program(opti, {"d": (d, (0, 1))}, {"x": x})
    assert ProgramSolver(problem.nlp).solve([[1, 0.5]]).outputs[0] == pytest.approx([0.5, 0.5])


def test_equality_compares_content():
    first, second = (load_model("p6").problem.nlp for _ in range(2))
    assert len({first, pickle.loads(pickle.dumps(second))}) == 1
    assert first != load_model("p2").problem.nlp


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o, x, d: {"opti": None}, "must be a casadi.Opti"),
        (lambda o, x, d: {"opti": ca.Opti()}, "no cost and no constraints"),
        (lambda o, x, d: {"tolerance": 5}, "between 0 and 1"),
        (lambda o, x, d: {"inputs": {}}, "inputs must be a dict"),
        (lambda o, x, d: {"inputs": {"d": d}}, "input 'd' must be"),
        (lambda o, x, d: {"inputs": {"d": (x, (0, 1))}}, "input 'd' must be an `opti.parameter"),
        (lambda o, x, d: {"inputs": {"d": (2 * d, (0, 1))}}, "input 'd' must be an `opti.param"),
        (lambda o, x, d: {"inputs": {"d": (ca.Opti().parameter(), (0, 1))}}, "of this Opti"),
        (lambda o, x, d: {"inputs": {"d": (d, (1, 0))}}, r"range of 'd\[0\]' is reversed"),
        (lambda o, x, d: {"inputs": {"d": (d, (0, np.inf))}}, "must be finite"),
        (lambda o, x, d: {"inputs": {"d": (d, [(0, 1)] * 3)}}, "list of 2 such pairs"),
        (lambda o, x, d: {"inputs": {"d": (d, 4)}}, "must be a pair"),
        (lambda o, x, d: {"inputs": {"a": (d[0], (0, 1))}}, r"'d\[1\]' has no value"),
        (lambda o, x, d: {"inputs": {"d": (d, (0, 1)), "e": (d[0], (0, 1))}}, "same parameter"),
        (lambda o, x, d: {"outputs": {"x": 3}}, "output 'x' must be an expression"),
        (lambda o, x, d: {"outputs": {"z": o.variable()}}, "'z' uses a symbol"),
        (lambda o, x, d: {"outputs": {"d": x}}, "used twice"),
        (lambda o, x, d: {"outputs": {"x": ca.repmat(x, 40)}}, "80 outputs"),
        (lambda o, x, d: {"constants": {"c": (d, 1)}}, "both an input and a constant"),
        (lambda o, x, d: {"constants": {"c": (o.parameter(2), [1, 2, 3])}}, "needs 2 values"),
        (lambda o, x, d: o.set_domain(x, "integer") or {}, "integer variables"),
        (lambda o, x, d: o.minimize(ca.sumsqr(o.variable(5_000))) or {}, "number of variables"),
    ],
)
def test_invalid_argument_raises_input_error(change, message):
    opti, x, d = make_projection_opti()
    arguments = {"opti": opti, "inputs": {"d": (d, (0, 1))}, "outputs": {"x": x}}
    arguments |= change(opti, x, d)
    with pytest.raises(InputError, match=message):
        Program(**arguments)


def build_shooting_program(method):
    """The states are far from their initial guess, where the dynamics are much faster."""
    state, force = ca.MX.sym("state"), ca.MX.sym("force")
    ode = {"x": state, "p": force, "ode": force - state**3 / 100}
    step = ca.integrator("step", method, ode, 0, 0.2)
    opti = ca.Opti()
    x, u, start = opti.variable(3), opti.variable(2), opti.parameter()
    opti.minimize(ca.sumsqr(x - 15) + 0.01 * ca.sumsqr(u))
    opti.subject_to([x[0] == start, opti.bounded(-50, u, 50)])
    for k in range(2):
        opti.subject_to(x[k + 1] == step(x0=x[k], p=u[k])["xf"])
    opti.set_value(start, 22)
    return opti, u[0], Program(opti, {"start": (start, (10, 25))}, {"u": u[0]})


@pytest.mark.parametrize("method", ["rk", "collocation", "cvodes"])
def test_program_with_integrator_has_output_limits_and_plausible_scales(method):
    problem = build_shooting_program(method)[2]
    assert (problem.outputs[0].low, problem.outputs[0].high) == (-50, 50)
    assert np.all((problem.nlp.scale > 1) & (problem.nlp.scale < 1_000))


def test_program_with_adaptive_integrator_matches_opti_solve():
    opti, output, problem = build_shooting_program("cvodes")
    opti.solver("ipopt", {"print_time": False}, {"print_level": 0, "sb": "yes", "tol": 1e-6})
    actual = ProgramSolver(problem.nlp).solve([[22]])
    assert actual.solved.all()
    assert actual.outputs[0, 0] == pytest.approx(opti.solve().value(output), abs=1e-3)
