import math

import numpy as np
import pytest

from mpc2c.errors import InputError
from mpc2c.twoscale.problem import ControlProblem, InteriorLayer, SolverOptions

REQUIRED_ARGUMENTS = {"eps": 1e-3, "convection": (1, 0), "target": 1}
POINTS = np.array([[0.0, 0.0], [0.3, 0.6], [1.0, 1.0]])


def test_function_with_eps_parameter_receives_the_current_eps():
    problem = ControlProblem(**REQUIRED_ARGUMENTS, source=lambda x1, x2, eps: x2 / eps)
    np.testing.assert_allclose(problem.with_eps(0.1).evaluate_scalar("source", POINTS), [0, 6, 10])


def test_divergence_evaluates_convection_only_inside_the_rectangle():
    problem = ControlProblem(
        **REQUIRED_ARGUMENTS | {"convection": lambda x1, x2: (x1**2.5, (1 - x2) ** 2.5)}
    )
    expected = 2.5 * (POINTS[:, 0] ** 1.5 - (1 - POINTS[:, 1]) ** 1.5)
    np.testing.assert_allclose(problem.compute_divergence(POINTS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"eps": 0}, "eps must be a positive"),
        ({"eps": math.nan}, "eps must be a positive"),
        ({"eps": 1e-14}, "too thin"),
        ({"beta": "1"}, "beta must be a positive"),
        ({"rectangle": (0, 1)}, "rectangle must be"),
        ({"rectangle": ((0, 1), (2, 2))}, "rectangle must be"),
        ({"convection": 1}, "convection must be a pair"),
        ({"convection": (1, 2, 3)}, "3 values"),
        ({"target": lambda x1, x2: math.sin(x1)}, "NumPy arrays"),
        ({"source": lambda x1, x2: 1 / x1}, r"source is not finite at \(0, 0\)"),
        ({"reaction": None}, "reaction is not finite"),
        ({"exact": lambda x1, x2: x1}, "exact must be a pair"),
        ({"layers": [(1, 0.5)]}, "must be an InteriorLayer"),
        ({"layers": [InteriorLayer(1, 1.5)]}, "outside the rectangle"),
        ({"layers": [InteriorLayer(1, 0.5, width=0)]}, "positive width"),
        ({"layers": [InteriorLayer(1, 0.5, field="y")]}, "state, adjoint or both"),
        ({"layers": [InteriorLayer(1, 0.5)] * 9}, "at most 8"),
    ],
)
def test_invalid_problem_raises_an_error_that_names_the_cause(overrides, message):
    with pytest.raises(InputError, match=message):
        ControlProblem(**REQUIRED_ARGUMENTS | overrides)


@pytest.mark.parametrize("options", [{"inputs": "fancy"}, {"loss": "l1"}, {"steps": 0}])
def test_invalid_solver_option_raises_an_error_that_names_it(options):
    with pytest.raises(InputError, match=next(iter(options))):
        SolverOptions(**options)
