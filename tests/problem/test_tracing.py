import casadi as ca
import numpy as np
import pytest

from mpc2c import MPC, Input, Parameter, Plant, State, load_model
from mpc2c.errors import InputError

A, B = np.array([[0, 1], [2, -0.3]]), np.array([[0], [1.5]])
Q = np.array([[10, 0.5], [0.5, 1]])
STATES = {"position": State(region=(-1, 1)), "speed": State(region=(-1, 1))}
INPUTS = {"force": Input(limits=(-5, 5))}
X, U = np.array([0.3, -0.7]), np.array([2.0])


def build_mpc(cost=lambda x, u: ca.sumsqr(x), **settings):
    return MPC(Plant(lambda x, u: A @ x + B @ u, STATES, INPUTS), 0.05, 3, cost, **settings)


def fill_mx_vector(x, u):
    derivative = ca.MX.zeros(2)
    derivative[0], derivative[1] = x.speed, A[1:] @ x + 1.5 * u
    return derivative


def build_sx_function():
    x, u = ca.SX.sym("x", 2), ca.SX.sym("u")
    return ca.Function("dynamics", [x, u], [A @ x + B @ u])


@pytest.mark.parametrize(
    "dynamics",
    [
        lambda x, u: A @ x + B @ u,
        lambda x, u: np.dot(A, x) + ca.mtimes(ca.DM(B), u),
        lambda x, u: A.dot(x) + B.dot(u),
        lambda x, u: x.T @ A.T + u * B.T,
        lambda x, u: np.hstack([A, B]) @ ca.vertcat(x, u),
        lambda x, u: [x[1], 2 * x[0] - 0.3 * x[-1] + 1.5 * u],
        lambda x, u: (x[1:], 2 * x[:1] - 0.3 * x["speed"] + 1.5 * u[0]),
        lambda x, u: np.array([x.speed, 2 * x.position - 0.3 * x.speed + 1.5 * u.force]),
        lambda x, u: {"speed": A[1:] @ x + 1.5 * u, "position": x[1]},
        fill_mx_vector,
        build_sx_function(),
    ],
)
def test_vector_dynamics_equal_the_matrix_product(dynamics):
    actual = Plant(dynamics, STATES, INPUTS).function(X, U, []).full().ravel()
    np.testing.assert_allclose(actual, A @ X + B @ U)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        (lambda x, u: x.T @ Q @ x + u.T @ u, X @ Q @ X + 4),
        (lambda x, u: np.array(x) @ Q @ np.array(x), X @ Q @ X),
        (lambda x, u: ca.bilin(Q, x, x) + u**2, X @ Q @ X + 4),
        (lambda x, u: np.sum(np.sin(x) ** 2) + np.square(u[0]), np.sum(np.sin(X) ** 2) + 4),
        (lambda x, u: ca.sumsqr(-x / 2) + sum(v**2 for v in x), 1.25 * X @ X),
    ],
)
def test_vector_cost_equals_its_numpy_value(cost, expected):
    assert float(build_mpc(cost).evaluate_stage(X, U, []).cost) == pytest.approx(expected)


def test_parameter_vector_lists_run_time_parameters_before_constants():
    parameters = {"weight": 3.0, "goal": Parameter(region=(-1, 1))}
    mpc = build_mpc(lambda x, u, p: p[1] * (x[0] - p[0]) ** 2, parameters=parameters)
    assert float(mpc.evaluate_stage(X, U, 0.5).cost) == pytest.approx(3 * 0.2**2)


def test_declared_name_hides_a_casadi_attribute():
    states = {name: State(region=(0, 1)) for name in ("T", "shape", "get")}
    plant = Plant(lambda x, u: [x.T + x.shape * x.get, ca.sumsqr(x), np.sum(x)], states, INPUTS)
    assert plant.function([1, 2, 3], 0, []).nonzeros() == [7, 14, 6]


def test_assignment_to_an_argument_does_not_reach_other_functions():
    def compute_cost(x, u):
        x[0] = 2 * x[0]
        return ca.sumsqr(x)

    stage = build_mpc(compute_cost, terminal_cost=lambda x: x[0] ** 2).evaluate_stage(X, U, [])
    assert (float(stage.cost), float(stage.terminal_cost)) == pytest.approx((0.85, 0.09))


def test_vector_constraint_has_a_named_row_for_each_finite_bound():
    mpc = build_mpc(
        constraints=lambda x, u: {
            "box": x <= np.array([np.inf, 2]),
            "band": ca.logic_and(x.position >= -3, x.position <= 4),
            "mixed": ca.vertcat(u + x[0], x[1]) >= -6,
        }
    )
    rows = ca.vertcat(*mpc.evaluate_stage(X, U, [])[3:]).nonzeros()
    assert dict(zip(mpc.constraint_names, rows, strict=True)) == pytest.approx(
        {"box[1]": -2.7, "band[0]": -3.3, "band[1]": -3.7, "mixed[0]": -8.3, "mixed[1]": -5.3}
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cost": lambda x, u: x[0] if x[1] > 0 else 0}, "in cost, .*casadi.if_else"),
        ({"cost": lambda x, u: max(x[0], 0)}, "casadi.fmax"),
        ({"constraints": lambda x, u: -1 <= x.speed <= 1}, "two comparisons"),
        ({"constraints": lambda x, u: -1 <= u <= 1}, "two comparisons"),
        ({"constraints": lambda x, u: (x.speed >= -1) <= 1}, "must be one comparison"),
        ({"constraints": lambda x, u: x.speed}, "must be one comparison"),
        ({"constraints": lambda x, u: x == 0}, "move it to `terminal_constraints`"),
        ({"cost": lambda x, u: x @ Q @ x}, r"2x1 matrix by a 2x2 matrix.*x\.T @ Q @ x"),
        ({"cost": lambda x, u: ca.sumsqr(x - np.ones(3))}, "shapes 2x1 and 3x1"),
        ({"cost": lambda x, u: x[2]}, "past the end of 2 entries"),
        ({"cost": lambda x, u: x**2}, "cost must be a scalar, not 2 values"),
        ({"cost": lambda x, u: None}, "cost must be a number or an expression, not None"),
        ({"cost": lambda x, u: ca.MX.sym("k") * x[0]}, "undeclared symbol k"),
        ({"cost": lambda x, u: ca.MX(2) * x[0] * ca.SX(2)}, "SX and MX expressions are mixed"),
    ],
)
def test_invalid_function_raises_input_error(settings, message):
    with pytest.raises(InputError, match=message):
        build_mpc(**settings)


@pytest.mark.parametrize(
    "source",
    [
        "from mpc2c import Input, Plant, State\n"
        "def compute_derivative(x, u):\n"
        "    return [u[0] if x[0] > 0 else 0]\n"
        "Plant(compute_derivative, {'x': State(region=(0, 1))}, {'u': Input(limits=(0, 1))})\n",
        "import casadi\nopti = casadi.Opti()\nopti.subject_to(0 <= opti.variable() <= 1)\n",
    ],
    ids=["plant", "opti"],
)
def test_truth_value_error_names_the_line_of_the_model_file(tmp_path, source):
    (tmp_path / "model.py").write_text(source)
    with pytest.raises(InputError, match=r"model\.py, line 3: .*if_else.*fmax.*two comparisons"):
        load_model(tmp_path / "model.py")
