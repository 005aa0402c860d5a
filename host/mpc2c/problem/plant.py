"""The plant model: its dynamics, and the declarations of its states, inputs and parameters."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from math import inf, pi
from numbers import Real
from typing import Any, Self

import casadi as ca
import numpy as np

from mpc2c.errors import InputError
from mpc2c.problem import checks
from mpc2c.problem.tracing import Tracer, stack_column
from mpc2c.signals import Array

MAX_STATES = 32
MAX_INPUTS = 12
MAX_RUN_TIME_PARAMETERS = 24
MAX_PARAMETERS = 200
MAX_MEASUREMENTS = 32


@dataclass(frozen=True)
class State:
    unit: str = ""
    _: KW_ONLY
    region: Any = None
    """The range of initial states. Defaults to `limits`, or to (-pi, pi) if periodic."""
    limits: Any = None
    """A state constraint (low, high). None leaves a side unbounded."""
    periodic: bool = False
    """An angle in radians."""
    penalty: float | None = None
    """Makes `limits` soft: each step costs `penalty` times the squared distance beyond them."""


@dataclass(frozen=True)
class Input:
    unit: str = ""
    _: KW_ONLY
    limits: Any = None
    rate_limits: Any = None
    """(low, high), in `unit` per second. None leaves a side unbounded."""


@dataclass(frozen=True)
class Measurement:
    """A sensor, whose reading is `function(x)`, `function(x, u)` or `function(x, u, p)`.

    `u` is the input that acted on the plant in the period before the sample.
    """

    function: Callable[..., Any]
    unit: str = ""
    _: KW_ONLY
    noise: Any = None
    """The standard deviation of the reading's error, including its resolution."""


@dataclass(frozen=True)
class Disturbance:
    """An unknown constant in `region`, such as a load or a bias, that the controller estimates."""

    unit: str = ""
    _: KW_ONLY
    region: Any = None


@dataclass(frozen=True)
class Parameter:
    """A value that the controller receives at each step, constant over the horizon."""

    unit: str = ""
    _: KW_ONLY
    region: Any = None
    tracks: str | None = None
    """The state for which this is the reference."""
    nominal: float | None = None
    """The value at the set point. Defaults to the tracked state's, or to the region's center."""


@dataclass(frozen=True)
class Uncertain:
    """A constant that is known only to lie in `region`. The MPC predicts with `value`."""

    value: float
    _: KW_ONLY
    region: Any = None


ParameterDeclaration = Parameter | Disturbance | Uncertain | float


class Plant:
    """`dynamics(x, u)` or `dynamics(x, u, p)` returns each state's time derivative.

    It returns a dict by name, or a vector in declared order. If `discrete`, the entries are the
    next values. In `parameters`, a number is a named constant, an `Uncertain` is a constant with
    a region, a `Parameter` is supplied at run time, and a `Disturbance` is estimated.

    The controller reads `measurements`, or every state if there are none. Its output acts on the
    plant `delay` control steps later.
    """

    def __init__(
        self,
        dynamics: Callable[..., Any],
        states: Mapping[str, State],
        inputs: Mapping[str, Input],
        parameters: Mapping[str, ParameterDeclaration] | None = None,
        discrete: bool = False,
        *,
        measurements: Mapping[str, Measurement] | None = None,
        delay: int = 0,
    ) -> None:
        states = checks.require_named_items(states, "states", (State,), MAX_STATES)
        inputs = checks.require_named_items(inputs, "inputs", (Input,), MAX_INPUTS)
        if not states or not inputs:
            raise InputError("a plant needs at least one state and one input")
        self.states = {name: _validate_state(name, state) for name, state in states.items()}
        self.inputs = {name: _validate_input(name, entry) for name, entry in inputs.items()}
        self.parameters = validate_parameters(parameters, self.states)
        checks.require_unique(self.states, self.inputs, self.parameters)
        self.discrete = discrete
        self.dt: float | None = None
        """The sampling period of a discrete plant in seconds, if it is known."""
        tracer = self.create_tracer(self.parameters)
        change = tracer.trace_dynamics(dynamics)
        self.function = ca.Function("dynamics", list(tracer.symbols.values()), [change])
        """(states, inputs, all parameters) -> derivatives, or next states."""
        self.nonsmooth_terms = tuple(tracer.nonsmooth_terms)
        self.delay = checks.require_count(delay, "delay, in control steps,", MAX_STATES, minimum=0)
        self.measurements = _validate_measurements(measurements or {})
        checks.require_unique(self.measurements, self.inputs, self.parameters)
        readings = [
            tracer.trace_scalar(entry.function, "measurement", "x?up")
            for entry in self.measurements.values()
        ]
        self.measurement_function = ca.Function(
            "measurements",
            list(tracer.symbols.values()),
            [stack_column(readings) if readings else tracer.symbols["x"]],
        )
        """(states, inputs, all parameters) -> the measurements, or the states if there are none."""

    @classmethod
    def from_state_space(
        cls,
        A: Any,
        B: Any = None,
        *,
        states: Mapping[str, State],
        inputs: Mapping[str, Input],
        discrete: bool | None = None,
        measurements: Mapping[str, Measurement] | None = None,
        delay: int = 0,
    ) -> Self:
        """Return the linear plant dx/dt = A x + B u, or x[k+1] = A x[k] + B u[k] if `discrete`.

        In place of both matrices, `A` may be a `StateSpace` of python-control or SciPy, whose `dt`
        says whether it is discrete. Its C and D are not used: declare `measurements` instead.
        """
        period = None
        if B is None:
            if not (hasattr(A, "A") and hasattr(A, "B")):
                raise InputError(
                    "from_state_space needs the matrices A and B, or a StateSpace, not one "
                    f"{type(A).__name__}: convert a transfer function with control.ss(system)"
                )
            A, B, period = A.A, A.B, getattr(A, "dt", None)
            if None not in (period, discrete) and bool(period) != bool(discrete):
                raise InputError(
                    f"discrete={discrete} contradicts the system's dt={period}: omit it"
                )

        def compute_dynamics(x: Any, u: Any) -> Any:
            state_matrix = _require_matrix(A, "A", (len(x), len(x)))
            return state_matrix @ x + _require_matrix(B, "B", (len(x), len(u))) @ u

        is_discrete = bool(discrete or period)
        plant = cls(
            compute_dynamics,
            states,
            inputs,
            None,
            is_discrete,
            measurements=measurements,
            delay=delay,
        )
        if period and period is not True:  # python-control's True is an unspecified period
            plant.dt = checks.require_number(period, "the system's dt")
        return plant

    def create_tracer(self, parameters: Mapping[str, ParameterDeclaration]) -> Tracer:
        """Return a tracer over the states, the inputs and `parameters`, in their order."""
        return Tracer(
            x={name: state.region for name, state in self.states.items()},
            u={name: entry.limits for name, entry in self.inputs.items()},
            p=_get_parameter_ranges(parameters),
        )


def _validate_state(name: str, state: State) -> State:
    limits = (-inf, inf) if state.limits is None else state.limits
    limits = checks.require_interval(limits, f"`limits` of {name!r}", allow_unbounded=True)
    if state.periodic and limits != (-inf, inf):
        raise InputError(f"{name!r} cannot be periodic and have limits: remove one")
    default_region = (-pi, pi) if state.periodic else state.limits
    region = default_region if state.region is None else state.region
    region = checks.require_interval(region, f"`region` of {name!r}")
    if region[0] >= limits[1] or region[1] <= limits[0]:
        raise InputError(f"`region` of {name!r} lies outside its limits {limits}: correct one")
    if state.penalty is not None:
        if limits == (-inf, inf):
            raise InputError(f"{name!r} has a `penalty` but no `limits`: add them, or remove it")
        state = replace(state, penalty=_require_positive(state.penalty, f"`penalty` of {name!r}"))
    return replace(state, region=region, limits=limits)


def _validate_input(name: str, entry: Input) -> Input:
    limits = checks.require_interval(entry.limits, f"`limits` of {name!r}")
    label = f"`rate_limits` of {name!r}"
    rates = (-inf, inf) if entry.rate_limits is None else entry.rate_limits
    rates = checks.require_interval(rates, label, allow_unbounded=True)
    if not rates[0] < 0 < rates[1]:
        raise InputError(f"{label} is {rates}: make low negative and high positive")
    return replace(entry, limits=limits, rate_limits=rates)


def _validate_measurements(measurements: Mapping[str, Measurement]) -> dict[str, Measurement]:
    entries = checks.require_named_items(
        measurements, "measurements", (Measurement,), MAX_MEASUREMENTS
    )
    return {
        name: replace(
            entry,
            noise=_require_positive(entry.noise, f"`noise` of {name!r}, a standard deviation,"),
        )
        for name, entry in entries.items()
    }


def _require_positive(value: Any, label: str) -> float:
    if (number := checks.require_number(value, label)) <= 0:
        raise InputError(f"{label} must be positive, not {value!r}")
    return number


def validate_parameters(
    parameters: Mapping[str, ParameterDeclaration] | None, states: Mapping[str, State]
) -> dict[str, ParameterDeclaration]:
    validated = checks.require_named_items(
        parameters or {}, "parameters", (Parameter, Disturbance, Uncertain, Real), MAX_PARAMETERS
    )
    for name, entry in validated.items():
        if isinstance(entry, Parameter) and entry.tracks:
            checks.require_known([entry.tracks], "state", states)
        if isinstance(entry, Parameter | Disturbance):
            region = checks.require_interval(entry.region, f"`region` of {name!r}")
            validated[name] = replace(entry, region=region)
        elif isinstance(entry, Uncertain):
            value = checks.require_number(entry.value, f"the constant {name!r}")
            region = checks.require_interval(entry.region, f"`region` of {name!r}")
            if not region[0] <= value <= region[1]:
                raise InputError(f"{name!r} is {value:g}, outside its region {region}: correct one")
            validated[name] = Uncertain(value, region=region)
        else:
            validated[name] = checks.require_number(entry, f"the constant {name!r}")
    return validated


def _get_parameter_ranges(
    parameters: Mapping[str, ParameterDeclaration],
) -> dict[str, tuple[float, float]]:
    return {
        name: entry.region
        if isinstance(entry, Parameter | Disturbance | Uncertain)
        else (entry, entry)
        for name, entry in parameters.items()
    }


def _require_matrix(value: Any, name: str, shape: tuple[int, int]) -> Array:
    try:
        matrix = np.asarray(value).astype(float, casting="same_kind")
    except TypeError, ValueError:
        matrix = np.array(np.nan)
    if not np.isfinite(matrix).all():
        raise InputError(f"{name} must be a matrix of finite numbers with no imaginary part")
    is_flat_vector = matrix.ndim < 2 and 1 in shape and matrix.size == max(shape)
    if matrix.shape != shape and not is_flat_vector:
        raise InputError(
            f"{name} has shape {matrix.shape}, but `states` and `inputs` require {shape}: "
            "declare one state for each row, and one input for each column of B"
        )
    return matrix.reshape(shape)
