"""Replace calls of CasADi's integrators, root finders and interpolants by scalar operations.

The DDP solver and training compile plain arithmetic, and Newton's method needs functions without
the noise of adaptive steps. Each replacement is compared with its original at probe points.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import redirect_stderr, suppress
from io import StringIO
from itertools import pairwise

import casadi as ca
import numpy as np

from mpc2c.problem import graph
from mpc2c.signals import Array

MAX_TABLE_ENTRIES = 2_500

_TARGET_ERROR, _MAX_ERROR = 1e-7, 1e-4  # of each output's range over the probes
_MAX_PROBE_COUNT = 128
_RK4_STEP_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_COLLOCATION_STEP_COUNTS = (1, 2, 4, 8, 16)
_NEWTON_ITERATION_COUNTS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24)
_REFERENCE_OPTIONS = {
    "reltol": 1e-10,
    "abstol": 1e-12,
    "max_num_steps": 100_000,
    "quad_err_con": True,
    "disable_internal_warnings": True,
}


def expand_function(function: ca.Function, probes: Array) -> ca.Function:
    """Return `function` as an SX function with no call nodes, or raise `InputError`.

    `probes` has one column for each point where it must be accurate: the nonzeros of all inputs.
    """
    function = graph.inline_function(function)
    calls = graph.find_nodes(function, ca.OP_CALL)
    if not calls:
        return function
    operands = [graph.stack_nonzeros(graph.get_operands(call)) for call in calls]
    operand_values = _evaluate(ca.Function("operands", function.sx_in(), operands), probes)
    offsets = np.cumsum([column.numel() for column in operands])[:-1]
    callees, callee_probes = {}, defaultdict(list)
    for call, values in zip(calls, np.split(operand_values, offsets), strict=True):
        callee = call.which_function()
        callees[hash(callee)] = callee
        callee_probes[hash(callee)].append(values)
    replacements = {
        key: _expand_callee(callee, _select_probes(np.hstack(callee_probes[key])))
        for key, callee in callees.items()
    }
    return graph.rewrite_function(function, replacements=replacements)


def _select_probes(probes: Array) -> Array:
    """Limit the number of finite columns, and keep those where a row is largest or smallest."""
    probes = probes[:, np.isfinite(probes).all(axis=0)]
    if probes.shape[1] <= _MAX_PROBE_COUNT:
        return probes
    sampled = np.random.default_rng(0).permutation(probes.shape[1])[:_MAX_PROBE_COUNT]
    return probes[:, np.unique(np.r_[sampled, probes.argmin(axis=1), probes.argmax(axis=1)])]


def _expand_callee(callee: ca.Function, probes: Array) -> ca.Function:
    if graph.is_integrator(callee):
        return expand_function(_unroll_integrator(_choose_integrator(callee, probes)), probes)
    if callee.class_name() in ("LinearInterpolant", "BSplineInterpolant"):
        table = _expand_interpolant(callee)
        return _choose_approximation(callee, [table], probes, "tabulate fixed values on a grid")
    if callee.class_name() in ("Newton", "FastNewton", "KinsolInterface", "ImplicitToNlp"):
        candidates = (_unroll_newton(callee, count) for count in _NEWTON_ITERATION_COUNTS)
        remedy = "give it a better initial guess, or narrow the region"
        return expand_function(_choose_approximation(callee, candidates, probes, remedy), probes)
    if callee.is_a("SXFunction") or callee.is_a("MXFunction"):  # declared with `never_inline`
        return expand_function(graph.copy_function_body(callee), probes)
    raise graph.make_unsupported_error(callee)


def _choose_approximation(
    original: ca.Function,
    candidates: Iterable[ca.Function],
    probes: Array,
    remedy: str,
    reference: ca.Function | None = None,
) -> ca.Function:
    """Return the first of `candidates` within `_TARGET_ERROR`, or else the most accurate one.

    They are compared with `reference`, by default `original`, at the probes where it succeeds.
    """
    expected = _evaluate(original if reference is None else reference, probes)
    is_valid = np.isfinite(expected).all(axis=0)
    if not is_valid.any():
        raise graph.make_unsupported_error(original, f"fails throughout the region: {remedy}")
    probes, expected = probes[:, is_valid], expected[:, is_valid]
    scale = np.ptp(expected, axis=1) + 1e-2 * abs(expected).max(axis=1)
    scale = np.maximum(scale, 1e-9 * scale.max() + 1e-300)[:, None]
    best, best_error = None, _MAX_ERROR
    for candidate in candidates:
        with np.errstate(all="ignore"):
            error = (abs(_evaluate(candidate, probes) - expected) / scale).max()
        if error < best_error:
            best, best_error = candidate, error
        if best_error < _TARGET_ERROR:
            break
    if best is None:
        reason = f"cannot be reproduced within {_MAX_ERROR:.2%} by scalar operations: {remedy}"
        raise graph.make_unsupported_error(original, reason)
    return best


def _evaluate(function: ca.Function, probes: Array) -> Array:
    """Return the nonzeros of all outputs for each column of `probes`, or NaN where a call fails."""
    results = np.full((function.nnz_out(), probes.shape[1]), np.nan)
    for column, probe in enumerate(probes.T):
        with suppress(RuntimeError), redirect_stderr(StringIO()):  # CasADi prints each failure
            results[:, column] = function.nz_from_out(function.call(function.nz_to_in(probe)))
    return results


def _choose_integrator(integrator: ca.Function, probes: Array) -> ca.Function:
    """Return the cheapest fixed-step integrator that reproduces `integrator`."""
    dae, fields = integrator.oracle(), _SerializedFields(integrator)
    if dae.nnz_out("zero"):
        raise graph.make_unsupported_error(integrator, "has events: write smooth dynamics instead")
    times = fields.read_number("Integrator::t0"), fields.read_vector("Integrator::tout")
    own_method = {"RungeKutta": "rk", "Collocation": "collocation"}.get(integrator.class_name())
    is_adaptive = own_method is None
    own_step_count = 0 if is_adaptive else fields.read_vector("FixedStepIntegrator::disc")[-1]

    def generate_candidates() -> Iterator[ca.Function]:
        schemes = [] if dae.nnz_in("z") else [("rk", count) for count in _RK4_STEP_COUNTS]
        for method, count in [*schemes, *(("collocation", n) for n in _COLLOCATION_STEP_COUNTS)]:
            if method == own_method and count >= own_step_count:
                break
            options = {"number_of_finite_elements": count}
            yield ca.integrator(integrator.name(), method, dae, *times, options)
        if not is_adaptive:
            yield integrator

    reference = None
    if is_adaptive:  # its own tolerances are usually looser than `_TARGET_ERROR`
        method = "idas" if dae.nnz_in("z") else "cvodes"
        reference = ca.integrator("reference", method, dae, *times, _REFERENCE_OPTIONS)
    remedy = 'shorten its interval, make its dynamics smooth, or use "rk"'
    return _choose_approximation(integrator, generate_candidates(), probes, remedy, reference)


def _unroll_integrator(integrator: ca.Function) -> ca.Function:
    """Chain the steps of a fixed-step integrator. An implicit step stays a root finder's call."""
    fields, step = _SerializedFields(integrator), integrator.get_function("step")
    times = [fields.read_number("Integrator::t0"), *fields.read_vector("Integrator::tout")]
    step_counts = np.diff(fields.read_vector("FixedStepIntegrator::disc"))
    symbols, step = graph.make_symbols(integrator), graph.inline_function(step)
    x, z, p, u = symbols[:4]
    # The unknowns of a step are (x, z) at each of its internal points.
    unknowns = ca.repmat(ca.vertcat(x, z), step.nnz_in(3) // (x.numel() + z.numel()))
    quadrature, columns = ca.SX.zeros(step.nnz_out(2)), []
    for interval, ((start, end), count) in enumerate(
        zip(pairwise(times), step_counts, strict=True)
    ):
        for k in range(count):
            h = (end - start) / count
            x, unknowns, increment = step(start + k * h, h, x, unknowns, p, u[:, interval])
            quadrature += ca.vec(increment)
        columns.append((x, unknowns[unknowns.numel() - z.numel() :, 0], quadrature))
    outputs = [ca.horzcat(*row) for row in zip(*columns, strict=True)]
    outputs += [ca.SX(*integrator.size_out(i)) for i in range(3, integrator.n_out())]
    return ca.Function(integrator.name(), symbols, [ca.densify(output) for output in outputs])


def _unroll_newton(rootfinder: ca.Function, iteration_count: int) -> ca.Function:
    """Take `iteration_count` Newton steps from the initial guess that `rootfinder` is given."""
    fields, equations = _SerializedFields(rootfinder), graph.inline_function(rootfinder.oracle())
    unknown_index, residual_index = (
        int(fields.read_number(f"Rootfinder::{name}")) for name in ("iin", "iout")
    )
    symbols = graph.make_symbols(rootfinder)
    unknown, residual = symbols[unknown_index], equations.call(symbols)[residual_index]
    update = unknown - ca.solve(ca.jacobian(residual, unknown), residual)
    iterate = ca.Function("newton_step", symbols, [update], {"cse": True})
    arguments = list(symbols)
    for _ in range(iteration_count):
        arguments[unknown_index] = iterate(*arguments)
    outputs = equations.call(arguments)
    outputs[residual_index] = arguments[unknown_index]
    return ca.Function(rootfinder.name(), symbols, outputs)


def _expand_interpolant(interpolant: ca.Function) -> ca.Function:
    """Write a table as a tensor-product B-spline. A linear one has degree 1, and extrapolates."""
    if interpolant.n_in() > 1:
        reason = "takes its grid or values as an argument: pass them to `casadi.interpolant`"
        raise graph.make_unsupported_error(interpolant, reason)
    fields = _SerializedFields(interpolant)
    is_linear = interpolant.class_name() == "LinearInterpolant"
    if is_linear:
        offsets = fields.read_vector("Interpolant::offset")[1:-1]
        grids = np.split(fields.read_vector("Interpolant::grid"), offsets)
        knots, degrees = [np.pad(grid, 1, "edge") for grid in grids], [1] * len(grids)
        coefficients = fields.read_vector("Interpolant::values")
    else:  # the derivatives that a spline caches are stored between its knots and its coefficients
        offsets = fields.read_vector("BSplineCommon::offset", is_last=False)[1:-1]
        knots = np.split(fields.read_vector("BSplineCommon::knots", is_last=False), offsets)
        degrees = fields.read_vector("BSplineCommon::degree", is_last=False)
        coefficients = fields.read_vector("BSpline::coeffs")
    if len(coefficients) > MAX_TABLE_ENTRIES:
        reason = f"has {len(coefficients):,} entries: resample it to at most {MAX_TABLE_ENTRIES:,}"
        raise graph.make_unsupported_error(interpolant, reason)
    point, values = ca.SX.sym("point", len(knots)), ca.SX(coefficients)
    for axis in reversed(range(len(knots))):
        basis = _build_spline_basis(point[axis], knots[axis].tolist(), degrees[axis], is_linear)
        values = ca.reshape(values, -1, basis.numel()) @ basis
    table = ca.Function(interpolant.name(), [point], [ca.densify(values)])
    return table.map(interpolant.size2_in(0)).expand()


def _build_spline_basis(x: ca.SX, knots: list[float], degree: int, extrapolate: bool) -> ca.SX:
    """Evaluate every B-spline of `knots` at `x`, by the Cox-de Boor recursion."""
    knots = [float(knot) for knot in knots]
    is_past = [x > knot if knot == knots[-1] else x >= knot for knot in knots]
    if extrapolate:
        is_past = [1, 1, *is_past[2:-2], 0, 0]
    spans = zip(pairwise(knots), pairwise(is_past), strict=True)
    basis = [first - second if low < high else 0 for (low, high), (first, second) in spans]
    for order in range(1, degree + 1):
        ramps = [
            (x - low) / (high - low) if low < high else 0
            for low, high in zip(knots, knots[order:], strict=False)
        ]
        terms = zip(pairwise(ramps), pairwise(basis), strict=True)
        basis = [rise * left + (1 - fall) * right for (rise, fall), (left, right) in terms]
    return ca.vertcat(*basis)


class _SerializedFields:
    """Reads the settings that CasADi has no getter for, from a function's labeled serialization.

    A label is followed by a type tag and a value: "d" for a double, "J" for an integer, or "V" for
    a length and that many values. Nested functions come first, so the last match is the default.
    """

    def __init__(self, function: ca.Function) -> None:
        letters = np.frombuffer(function.serialize({"debug": True}).encode(), np.uint8) - ord("a")
        self._data = (letters[::2] + 16 * letters[1::2]).tobytes()

    def read_number(self, label: str) -> float:
        return self._unpack(self._find_value(label, is_last=True))

    def read_vector(self, label: str, is_last: bool = True) -> list:
        offset = self._find_value(label, is_last) + 1
        return [self._unpack(offset + 9 * (i + 1)) for i in range(int(self._unpack(offset)))]

    def _find_value(self, label: str, is_last: bool) -> int:
        key = struct.pack("<i", len(label)) + label.encode()
        return (self._data.rindex(key) if is_last else self._data.index(key)) + len(key)

    def _unpack(self, offset: int) -> float:
        code = {ord("d"): "<d", ord("J"): "<q"}[self._data[offset]]
        return struct.unpack_from(code, self._data, offset + 1)[0]
