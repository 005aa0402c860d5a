"""The parametric nonlinear program (NLP) to which an `MPC` or a `Program` is transcribed."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import casadi as ca
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from mpc2c.errors import InputError
from mpc2c.problem import graph
from mpc2c.problem.expansion import expand_function
from mpc2c.signals import Array, Signal, get_bounds, get_half_widths

if TYPE_CHECKING:
    from mpc2c.problem.mpc import MPC

_IRLS_ITERATIONS = 30
_PROBE_COUNT = 8
_PROBE_SOLVER_OPTIONS = {
    "print_time": False,
    "show_eval_warnings": False,
    "calc_lam_p": False,
    "detect_simple_bounds": True,
    "ipopt.print_level": 0,
    "ipopt.sb": "yes",
    "ipopt.tol": 1e-2,
    "ipopt.max_iter": 20,
    "ipopt.hessian_approximation": "limited-memory",
}


@dataclass(frozen=True, eq=False)
class Nlp:
    """Minimize f(x, p) subject to h(x, p) = 0 and g(x, p) <= 0, with outputs y(x, p).

    In the user's units, the Lagrangian is f + nu . h + lambda . g, with lambda >= 0.
    """

    symbolic: ca.Function
    """(x, p, c) -> (f, h, g, y), where c holds the named constants."""
    constants: dict[str, float]
    inputs: tuple[Signal, ...]
    """The entries of p, whose ranges are the region."""
    outputs: tuple[Signal, ...]
    """The entries of y, whose ranges are their known limits, if any."""
    variables: tuple[str, ...]
    equalities: tuple[str, ...]
    inequalities: tuple[str, ...]
    scale: Array
    """A typical magnitude of each variable."""
    nonsmooth_terms: tuple[graph.NonsmoothTerm, ...]

    @cached_property
    def function(self) -> ca.Function:
        """(x, p) -> (f, h, g, y), with the constants at their values."""
        symbol = ca.SX.sym if self.symbolic.is_a("SXFunction") else ca.MX.sym
        x, p = symbol("x", len(self.variables)), symbol("p", len(self.inputs))
        return ca.Function("nlp", [x, p], self.symbolic(x, p, list(self.constants.values())))

    @cached_property
    def solver_function(self) -> ca.Function:
        """`function`, in the form that the solvers differentiate."""
        return self.function


@dataclass(frozen=True, eq=False)
class ProgramNlp(Nlp):
    """The `Nlp` of a `Program`. An output that depends on multipliers is NaN in `symbolic`."""

    output_function: ca.Function
    """(x, p, multipliers) -> y, with the equalities' multipliers first."""
    initial_guess: Array

    @cached_property
    def solver_function(self) -> ca.Function:
        """`function` with fixed steps in its integrators, and with a subgradient for each norm."""
        function = _expand_integrators(self.function, self._solve_probes)
        return graph.guard_norms(function) if function.is_a("SXFunction") else function

    def _solve_probes(self) -> Array:
        """Return columns (x, p) of approximate solutions, since x has no declared range."""
        x, p = ca.MX.sym("x", len(self.variables)), ca.MX.sym("p", len(self.inputs))
        f, h, g, _ = self.function(self.scale * x, p)
        problem = {"x": x, "p": p, "f": ca.densify(f), "g": ca.densify(ca.vertcat(h, g))}
        solver = ca.nlpsol("probe", "ipopt", problem, _PROBE_SOLVER_OPTIONS)
        lower_bounds = np.r_[np.zeros(h.numel()), np.full(g.numel(), -np.inf)]
        low, high = get_bounds(self.inputs)
        # Most entries are clipped to a face of the region, where the solutions are largest.
        fractions = (
            np.random.default_rng(0).uniform(-1, 2, (_PROBE_COUNT // 2, len(low))).clip(0, 1)
        )
        columns = []
        for point in low + np.vstack([fractions, 1 - fractions]) * (high - low):
            solution = self.initial_guess / self.scale
            with suppress(RuntimeError):  # the bounds cross at this point
                solution = solver(x0=solution, p=point, lbg=lower_bounds, ubg=0)["x"].nonzeros()
            columns.append(np.r_[self.scale * solution, point])
        return np.transpose(columns)

    # Equal by content, so that a worker process builds one solver for all its copies.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProgramNlp) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    @cached_property
    def _digest(self) -> bytes:
        functions = self.symbolic.serialize(), self.output_function.serialize()
        names = self.variables, self.equalities, self.inequalities, self.inputs, self.outputs
        numbers = self.constants, self.scale.tolist(), self.initial_guess.tolist()
        return hashlib.sha256(repr((functions, names, numbers)).encode()).digest()


def _expand_integrators(function: ca.Function, get_probes: Callable[[], Array]) -> ca.Function:
    """Return `function` with no call nodes if it has an integrator, and unchanged otherwise."""
    if any(map(graph.is_integrator, function.find_functions())):
        with suppress(InputError):  # the solvers can call what has no scalar form, if slowly
            return expand_function(function, get_probes())
    return function


def transcribe_mpc(mpc: MPC) -> Nlp:
    """Transcribe an MPC by multiple shooting, with the measured state as x(1).

    Each step k adds the variables u(k) and x(k+1), the equalities F(x(k), u(k)) - x(k+1), and as
    inequalities the lower and upper limits of u(k), its path constraints, and those of x(k+1).
    The terminal equalities and inequalities come last.
    """
    inputs, c = ca.SX.sym("p", len(mpc.inputs)), ca.SX.sym("c", len(mpc.constants))
    x, p = ca.vertsplit(inputs, [0, len(mpc.states), len(mpc.inputs)])
    low, high = get_bounds(mpc.outputs)
    variables, equalities, inequalities, cost = [], [], [], 0
    for _ in range(mpc.horizon):
        next_x, u, _ = mpc.make_symbols()
        stage, next_stage = mpc.evaluate_stage(x, u, p, c), mpc.evaluate_stage(next_x, u, p, c)
        variables += [u, next_x]
        equalities += [stage.next_state - next_x]
        inequalities += [low - u, u - high, stage.input_constraints, next_stage.state_constraints]
        cost, x = cost + stage.cost, next_x
    cost += next_stage.terminal_cost
    terminal = ca.vertsplit(mpc.evaluate_terminal_constraints(x, p, c))
    terminal_names = tuple(f"{n} at step {mpc.horizon + 1}" for n in mpc.terminal_constraint_names)
    equality_count = mpc.terminal_equality_count
    equalities += terminal[:equality_count]
    inequalities += terminal[equality_count:]
    results = [cost, ca.vertcat(*equalities), ca.vertcat(*inequalities), variables[0]]

    steps = range(1, mpc.horizon + 1)
    names = [
        [(u.name, k) for u in mpc.outputs] + [(x.name, k + 1) for x in mpc.states] for k in steps
    ]
    limit_names = [f"{u.name}({{k}}) >= {u.low:g}" for u in mpc.outputs]
    limit_names += [f"{u.name}({{k}}) <= {u.high:g}" for u in mpc.outputs]
    input_row_count = stage.input_constraints.numel()
    return Nlp(
        ca.Function("mpc", [ca.vertcat(*variables), inputs, c], results),
        mpc.constants,
        mpc.inputs,
        mpc.outputs,
        variables=tuple(f"{name}({k})" for step in names for name, k in step),
        equalities=tuple(f"dynamics of {x.name}({k + 1})" for k in steps for x in mpc.states)
        + terminal_names[:equality_count],
        inequalities=tuple(
            name
            for k in steps
            for name in [limit.replace("{k}", str(k)) for limit in limit_names]
            + [
                f"{n} at step {k + (i >= input_row_count)}"
                for i, n in enumerate(mpc.constraint_names)
            ]
        )
        + terminal_names[equality_count:],
        scale=np.tile(get_half_widths(mpc.outputs + mpc.states), mpc.horizon),
        nonsmooth_terms=mpc.nonsmooth_terms,
    )


def estimate_variable_scales(
    program: ca.Function, guess: Array, probes: Array, constants: Sequence[float]
) -> Array:
    """Estimate each variable's magnitude s, by balancing the Taylor terms about `guess`.

    A term of function k in variables i and j gives log |term| + log s_i + log s_j = log t_k. These
    equations are fitted by iteratively reweighted least squares. A change of units only shifts the
    logarithms, so the scales follow the units. `probes` has shape (points, inputs).
    """
    # An integrator's derivatives have rounding noise in place of zeros, which would be fitted.
    noise = np.random.default_rng(0).uniform(-1e-3, 1e-3, (len(probes), len(guess)))
    points = np.hstack([guess + noise, probes, np.tile(constants, (len(probes), 1))])
    program = _expand_integrators(program, points.transpose)
    symbol_type = ca.SX if program.is_a("SXFunction") else ca.MX
    x, p = symbol_type.sym("x", len(guess)), symbol_type.sym("p", probes.shape[1])
    f, h, g, _ = program(x, p, constants)
    functions = ca.vertcat(f, h, g)
    jacobian = ca.jacobian(functions, x)
    function_indices, variable_indices = np.array(jacobian.sparsity().get_triplet(), int)
    hessians = ca.jacobian(ca.vec(jacobian.nz[:]), x)
    jacobian_indices, second_indices = np.array(hessians.sparsity().get_triplet(), int)
    terms = ca.vertcat(h, g, ca.vec(jacobian.nz[:]), ca.vec(hessians.nz[:]))
    evaluate_terms = ca.Function("terms", [x, p], [ca.densify(terms)])
    values = np.abs(evaluate_terms(guess, probes.T).full())
    # A nonzero initial guess also indicates the variable's magnitude.
    magnitudes = np.concatenate([values.mean(axis=1), np.abs(guess)])

    n, m = len(guess), functions.numel()
    variable_rows, function_rows = sparse.eye(n, n + m).tocsr(), sparse.eye(m, n + m, n).tocsr()
    linear_rows = variable_rows[variable_indices] - function_rows[function_indices]
    quadratic_rows = linear_rows[jacobian_indices] + variable_rows[second_indices]
    blocks = [-function_rows[1:], linear_rows, quadratic_rows, -variable_rows]
    design = sparse.vstack(blocks).tocsr()
    is_usable = np.isfinite(magnitudes) & (magnitudes > 0)
    design, target = design[is_usable], -np.log(magnitudes[is_usable])
    weights = np.ones(len(target))
    for _ in range(_IRLS_ITERATIONS):
        weighted = design.T @ sparse.diags(weights)
        normal_matrix = weighted @ design + 1e-9 * sparse.eye(n + m)
        log_scales = spsolve(normal_matrix.tocsc(), weighted @ target)
        # Large terms harm the conditioning, whereas small ones are only negligible.
        residuals = design @ log_scales - target
        weights = 1 / np.where(residuals > 0, residuals, residuals**2).clip(min=1)
    return np.exp(log_scales[:n])
