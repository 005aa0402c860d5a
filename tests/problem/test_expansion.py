import casadi as ca
import numpy as np
import pytest
from scipy.linalg import expm

from mpc2c import MPC, Input, Plant, State
from mpc2c.errors import InputError
from mpc2c.problem.graph import find_nodes

STATES = {"position": State(region=(-1, 1)), "speed": State(region=(-1, 1))}
INPUTS = {"force": Input(limits=(-2, 2))}

x, u, z, t = ca.MX.sym("x", 2), ca.MX.sym("u"), ca.MX.sym("z"), ca.MX.sym("t")
MASS = ca.blockcat([[2, 0.5 * ca.cos(x[0])], [0.3 * x[1], 1]])
ODE = {"x": x, "p": u, "ode": ca.vertcat(x[1], (1 - x[0] ** 2) * x[1] - x[0] + u)}
DAE = {"x": x, "z": z, "p": u, "ode": ca.vertcat(x[1], z), "alg": z + 0.01 * z**3 + x[0] - u}
TIGHT_TOLERANCES = {"reltol": 1e-10, "abstol": 1e-10}
GRID = np.array([-0.9, -0.5, 0, 0.2, 0.6, 0.8])  # smaller than the region


def make_function(expression, **options):
    return ca.Function("f", [x, u], [expression], options)


def integrate(method, dae=ODE, times=(0, 0.1), **options):
    return ca.integrator("step", method, dae, *times, options)(x0=x, p=u)["xf"][:, -1]


def integrate_time_varying_quadrature():
    dae = {"t": t, "x": x, "u": u, "ode": ODE["ode"] + t, "quad": x[0] ** 2}
    step = ca.integrator("step", "rk", dae, 1, [1.05, 1.2], {"number_of_finite_elements": 3})
    result = step(x0=x, u=ca.horzcat(u, -u))
    return result["qf"].T + result["xf"][:, 1]


def look_up(method, grids, width=1):
    values = np.random.default_rng(0).random(width * np.prod([len(grid) for grid in grids]))
    table = ca.interpolant("table", method, grids, values)
    return table(x) if len(grids) == 2 else ca.vertcat(table(x[0]), table(u))


def find_root():
    equations = ca.Function("equations", [z, u], [z**3 + z - u, 2 * z])
    return ca.vertcat(*ca.rootfinder("root", "newton", equations)(0, u))


SOLVE = make_function(ca.solve(MASS, x * u))
EXPRESSIONS = {
    "solve": lambda: SOLVE(x, u),
    "transposed_solve": lambda: ca.solve(MASS.T, x),
    "inverse": lambda: ca.inv(MASS) @ x,
    "mapped_solve": lambda: ca.sum2(SOLVE.map(2)(x, ca.horzcat(u, 1))),
    "accumulated_solve": lambda: SOLVE.mapaccum(2)(x, u)[:, 1],
    "never_inline": lambda: make_function(ca.solve(MASS, x), never_inline=True)(x, u),
    "rk": lambda: integrate("rk"),
    "coarse_rk": lambda: integrate("rk", times=(0, 0.5), number_of_finite_elements=1),
    "collocation": lambda: integrate("collocation"),
    "implicit_euler": lambda: integrate(
        "collocation", number_of_finite_elements=2, interpolation_order=1
    ),
    "cvodes": lambda: integrate("cvodes", **TIGHT_TOLERANCES),
    "dae": lambda: integrate("idas", DAE, **TIGHT_TOLERANCES),
    "quadrature": integrate_time_varying_quadrature,
    "solve_in_integrator": lambda: integrate("rk", ODE | {"ode": SOLVE(x, u)}),
    "linear_table": lambda: look_up("linear", [GRID]),
    "linear_vector_table_2d": lambda: look_up("linear", [GRID, GRID[1:]], width=2),
    "spline": lambda: look_up("bspline", [GRID]),
    "spline_2d": lambda: look_up("bspline", [GRID, GRID[1:]], width=2),
    "rootfinder": find_root,
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_plant_equals_the_casadi_function_and_has_no_calls(name):
    original = make_function(EXPRESSIONS[name]())
    plant = Plant(original, STATES, INPUTS, discrete=True)
    assert plant.function.is_a("SXFunction") and not find_nodes(plant.function, ca.OP_CALL)
    states, controls = np.split(np.random.default_rng(1).uniform(-1, 1, (3, 20)), [2])
    np.testing.assert_allclose(
        plant.function(states, 2 * controls, []).full(),
        original(states, 2 * controls).full(),
        atol=1e-6,
    )


def test_stiff_integrator_matches_the_matrix_exponential_and_prints_nothing(capfd):
    matrix = np.array([[0, 1], [-2_000, -2_000]])
    step = make_function(integrate("cvodes", ODE | {"ode": matrix @ x}))
    actual = Plant(step, STATES, INPUTS, discrete=True).function([0.5, -1], 0, []).nonzeros()
    assert actual == pytest.approx(expm(0.1 * matrix) @ [0.5, -1], abs=1e-6)
    assert capfd.readouterr() == ("", "")


def test_calls_in_costs_and_constraints_are_expanded():
    square = ca.interpolant("square", "bspline", [2 * GRID], 4 * GRID**2)
    mpc = MPC(
        Plant(lambda x, u: [x.speed, u.force], STATES, INPUTS),
        0.1,
        3,
        cost=lambda x, u: square(x.position) + ca.sumsqr(SOLVE(x, u)),
        constraints=lambda x, u: square(x.speed) <= 1,
    )
    symbols = mpc.make_symbols()
    stage = ca.Function("stage", symbols, list(mpc.evaluate_stage(*symbols)))
    assert not find_nodes(stage, ca.OP_CALL)
    assert float(mpc.evaluate_stage([0.5, 0.3], 0, []).cost) == pytest.approx(0.25)
    assert float(mpc.evaluate_stage([0.5, 0.3], 0, []).state_constraints) == pytest.approx(-0.91)


def solve_nested_program():
    options = {"print_time": False, "ipopt.print_level": 0, "ipopt.sb": "yes"}
    solver = ca.nlpsol("inner", "ipopt", {"x": z, "p": u, "f": (z - u) ** 2}, options)
    return x * solver(p=u)["x"]


@pytest.mark.parametrize(
    ("build_expression", "message"),
    [
        (solve_nested_program, "'inner' .* has no form in scalar operations"),
        (lambda: look_up("linear", [np.arange(60.0)] * 2) * x, "3,600 entries: resample"),
        (lambda: ca.interpolant("table", "linear", [GRID])(u, GRID) * x, "as an argument"),
    ],
)
def test_unsupported_function_raises_input_error(build_expression, message):
    with pytest.raises(InputError, match=message):
        Plant(make_function(build_expression()), STATES, INPUTS)


@pytest.mark.parametrize(
    ("friction", "text", "smooth_form"),
    [
        (ca.sign, "sign(speed) in dynamics", "tanh(speed / eps)"),
        (ca.fabs, "fabs(speed) in dynamics", "sqrt(speed**2 + eps**2)"),
        (lambda v: ca.if_else(v > 0, 1, -1), "the switch on 0 < speed in dynamics", "tanh"),
        (ca.interpolant("drag", "linear", [GRID], GRID**2), "interpolant 'drag'", "bspline"),
    ],
)
def test_nonsmooth_term_is_named_with_its_smooth_form(friction, text, smooth_form):
    def compute_derivative(x, u, p):
        return [x.speed, u.force - ca.fabs(p.gain) * friction(x.speed)]

    (term,) = Plant(compute_derivative, STATES, INPUTS, {"gain": 0.5}).nonsmooth_terms
    assert text in term.text and smooth_form in term.smooth_form


def test_spline_and_square_root_of_a_state_are_smooth():
    spline = ca.interpolant("spline", "bspline", [GRID], GRID**2)
    plant = Plant(lambda x, u: [spline(x.speed), ca.sqrt(2 + x.speed)], STATES, INPUTS)
    assert plant.nonsmooth_terms == ()
