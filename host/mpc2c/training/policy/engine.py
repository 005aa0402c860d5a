"""The compiled rollout engine: policy, plant and loss as one SIMD function, on every core.

It simulates the real-valued network, for training only. Validation runs the exported integer C.
"""

import ctypes
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from jinja2 import Template
from joblib import cpu_count
from numpy.typing import DTypeLike

from mpc2c.estimation.design import get_estimator
from mpc2c.loop.criteria import Cases, ConvergenceCriteria
from mpc2c.loop.rollout import get_reference_mask
from mpc2c.native import load_library
from mpc2c.signals import Array
from mpc2c.solve.vectorize import render_vector_header
from mpc2c.training.policy.kernels import LossConfig, RolloutKernels
from mpc2c.training.policy.network import PolicyFamily, TrainablePolicy

LANES = 32
"""Rollouts are simulated in blocks of this many."""

_FLAGS = ("-O2", "-march=native", "-fno-math-errno", "-fno-strict-aliasing", "-ffp-contract=fast")
_NOISE_STEPS = 127
_MAX_FLOAT_OFFSET = 1e3  # of a state's scale: further from zero, float32 does not resolve it
_NOT_FINITE_RESULT = 1e6
_ACTIVATIONS = {  # of the sum x, and the derivative in terms of the output y
    "relu": ("keep((mask)(x > 0), x)", "TEST(y > 0)"),
    "tanh": ("vector_tanh(x, x)", "1 - y * y"),
    "sigmoid": ("(1 + vector_tanh(x / 2, x)) / 2", "y * (1 - y)"),
}


@dataclass(frozen=True, eq=False)
class Scenarios(Cases):
    """Cases, each with a perturbation of its loop and the weights of its loss."""

    control_gains: Array
    """(rollouts, controls): multiplies each control's distance from the equilibrium's."""
    delays: Array
    """In control periods. A fraction mixes two consecutive controls."""
    noise: Array
    """The measurement noise's standard deviation, as a fraction of each state's scale."""
    is_perturbed: Array
    """If so, the loop must hold as in a margin test, and not settle."""
    weights: Array
    """(rollouts, 3): of the cost, the constraint violation and the final error."""

    @classmethod
    def from_cases(cls, cases: Cases, weights: tuple[float, float, float]) -> Self:
        """Return unperturbed scenarios, without the cases that have no steady state."""
        cases = cases[np.isfinite(cases.targets).all(1)]
        count, control_count = len(cases), cases.targets.shape[1] - cases.initial_states.shape[1]
        return cls(
            cases.initial_states,
            cases.constants,
            cases.targets,
            control_gains=np.ones((count, control_count)),
            delays=np.zeros(count),
            noise=np.zeros(count),
            is_perturbed=np.zeros(count),
            weights=np.tile(weights, (count, 1)),
        )


class RolloutResults(NamedTuple):
    """Each array is (networks, rollouts), including the repeats that fill the last block."""

    loss: Array
    error: Array
    """The final error. Above 1, the rollout has not settled, or with a perturbation held."""
    violation: Array
    """The largest constraint value, as a fraction of its range."""
    domain_excess: Array
    """Positive if a state leaves the domain, so that the exported C would return a flag."""
    cost: Array
    """Summed over the steps, less the cost of resting."""


class RolloutEngine:
    """Simulates networks of any shape in `family`, with delays of up to `max_delay` periods."""

    def __init__(
        self,
        criteria: ConvergenceCriteria,
        family: PolicyFamily,
        loss: LossConfig,
        max_delay: float,
    ) -> None:
        self.criteria, mpc, state_count = criteria, criteria.mpc, len(criteria.scale)
        self._kernels = kernels = RolloutKernels(criteria, family, loss, int(np.ceil(max_delay)))
        is_resolved = abs(criteria.equilibrium.input / kernels.scale).max() < _MAX_FLOAT_OFFSET
        self._dtype: DTypeLike = np.float32 if is_resolved else np.float64
        reference = self._standardize(criteria.equilibrium.input[None])
        if mpc.reference is not None:
            reference = self._standardize(np.pad(mpc.reference, ((0, 0), (state_count, 0))))
        self._reference = np.ascontiguousarray(reference[:, state_count:], self._dtype)
        noise = np.random.default_rng(0).normal(size=(_NOISE_STEPS, kernels.noise.numel(), LANES))
        self._noise = noise.astype(self._dtype)

        self._thread_count = cpu_count()
        self._threads = ThreadPoolExecutor(self._thread_count)
        self._functions: dict[bool, Callable[..., None]] = {}

    def _get_function(self, has_gradient: bool) -> Callable[..., None]:
        """Compile on first use. The function with gradients does the other's work too."""
        if function := self._functions.get(True) or self._functions.get(has_gradient):
            return function
        kernels, mpc = self._kernels, self.criteria.mpc
        real, (activation, derivative) = (
            "float" if self._dtype == np.float32 else "double",
            _ACTIVATIONS[kernels.family.activation],
        )
        source = Template(Path(__file__).with_name("engine.c.j2").read_text("utf-8")).render(
            host=platform.node(),
            vector_header=render_vector_header(real, LANES, ignores_nan=False),
            kernels=kernels.emit_source(has_gradient),
            has_gradient=has_gradient,
            activation=activation,
            derivative=derivative,
            state_count=kernels.state.numel(),
            setting_count=kernels.settings.numel(),
            result_count=len(RolloutResults._fields),
            noise_count=kernels.noise.numel(),
            signal_count=len(mpc.states) + len(mpc.outputs),
            noise_steps=_NOISE_STEPS,
            parameter_count=len(mpc.parameters),
            control_count=len(mpc.outputs),
            max_step_count=self.criteria.baseline_steps,
            reference_step_count=len(self._reference),
        )
        self._functions[has_gradient] = load_library({"engine.c": source}, _FLAGS).simulate
        return self._functions[has_gradient]

    def pack(self, scenarios: Scenarios, step_count: int) -> Array:
        """Return blocks of LANES scenarios. Repeats with no weight fill the last one.

        A rollout is no longer than the MPC's.
        """
        criteria, mpc, kernels = self.criteria, self.criteria.mpc, self._kernels
        block_count, count = -(-len(scenarios) // LANES), len(scenarios)
        scenarios = scenarios[np.resize(np.arange(count), block_count * LANES)]
        scenarios.weights[count:] = 0
        inputs, controls = np.hsplit(
            scenarios.targets + criteria.equilibrium_shift, [len(mpc.inputs)]
        )
        ages = np.arange(len(kernels.past_controls) + 1)
        settings = {
            "step_count": np.full(len(scenarios), min(step_count, criteria.baseline_steps)),
            "target_state": self._standardize(inputs)[:, : len(mpc.states)],
            "target_control": kernels.family.scale_outputs(controls),
            "resting_cost": criteria.compute_resting_costs(scenarios.targets, scenarios.constants),
            "constants": scenarios.constants,
            "control_gains": scenarios.control_gains,
            "delay_weights": np.maximum(0, 1 - abs(scenarios.delays[:, None] - ages)),
            "noise": scenarios.noise,
            "follows_reference": get_reference_mask(mpc, scenarios.initial_states),
            "is_perturbed": scenarios.is_perturbed,
            "weights": scenarios.weights,
        }
        initial_states = mpc.wrap_inputs(scenarios.initial_states)
        past_controls = np.zeros((len(scenarios), len(kernels.past_controls) * len(mpc.outputs)))
        past_controls[:, : len(mpc.history.signals)] = self._standardize(initial_states)[
            :, mpc.history.indices
        ]
        rows = np.column_stack(
            [
                self._standardize(initial_states),
                past_controls,
                self._compute_first_estimates(initial_states, scenarios.constants),
                *(settings[name] for name in kernels.setting),
            ]
        )
        blocks = rows.reshape(block_count, LANES, rows.shape[1])
        return np.ascontiguousarray(blocks.swapaxes(1, 2), self._dtype)

    def _compute_first_estimates(self, initial_states: Array, constants: Array) -> Array:
        if not self.criteria.mpc.has_estimator:
            return initial_states[:, :0]
        estimator = get_estimator(self.criteria.mpc)
        readings = estimator.measure_batch(initial_states, constants)
        estimates = estimator.correct_batch(
            estimator.initialize_batch(initial_states, readings), readings
        )
        return self._standardize(estimates)[:, estimator.is_estimated]

    def evaluate(
        self, policy: TrainablePolicy, scenarios: Scenarios, step_count: int | None = None
    ) -> RolloutResults:
        """Return one value for each scenario. By default the rollouts are as long as the MPC's."""
        if not len(scenarios):
            return RolloutResults(*np.empty((len(RolloutResults._fields), 0)))
        blocks = self.pack(scenarios, step_count or self.criteria.baseline_steps)
        results = self._run(policy.sizes, policy.parameters[None], blocks, None)
        return RolloutResults(*(values[0, : len(scenarios)] for values in results))

    def simulate(self, sizes: tuple[int, ...], networks: Array, blocks: Array) -> RolloutResults:
        """Roll each of `networks`, a flat parameter vector, out from each of `blocks`."""
        return self._run(sizes, networks, blocks, None)

    def differentiate(
        self, sizes: tuple[int, ...], parameters: Array, blocks: Array
    ) -> tuple[Array, Array]:
        """Return each rollout's loss, and its gradient as (rollouts, parameters)."""
        gradients = np.zeros((1, len(blocks), len(parameters), LANES), self._dtype)
        losses = self._run(sizes, parameters[None], blocks, gradients).loss[0]
        rows = gradients[0].swapaxes(1, 2).reshape(len(losses), -1)
        return losses, np.where(np.isfinite(rows), rows, 0)

    def _run(
        self, sizes: tuple[int, ...], networks: Array, blocks: Array, gradients: Array | None
    ) -> RolloutResults:
        networks = np.ascontiguousarray(networks, self._dtype)
        size_array, field_count = np.array(sizes, np.int32), len(RolloutResults._fields)
        results = np.empty((len(networks), len(blocks), field_count, LANES), self._dtype)

        function = self._get_function(gradients is not None)

        def get_pointer(array: Array) -> ctypes.c_void_p:
            return ctypes.c_void_p(array.ctypes.data)

        def simulate_part(index: tuple[slice, slice]) -> None:
            weights, starts = networks[index[0]], blocks[index[1]]
            function(
                *(len(sizes) - 1, get_pointer(size_array), len(weights), get_pointer(weights)),
                len(starts),
                *map(get_pointer, (starts, self._noise, self._reference, results[index])),
                None if gradients is None else get_pointer(gradients[index]),
            )

        # Each part must be contiguous, so threads share the networks or one network's blocks.
        count = len(networks) if len(networks) > 1 else len(blocks)
        ends = np.linspace(0, count, min(count, 2 * self._thread_count) + 1).astype(int)
        parts = [(slice(*pair), slice(None)) for pair in pairwise(ends)]
        list(self._threads.map(simulate_part, [p if len(networks) > 1 else p[::-1] for p in parts]))
        results = np.where(np.isfinite(results), results, _NOT_FINITE_RESULT)
        return RolloutResults(*np.moveaxis(results, 2, 0).reshape(field_count, len(networks), -1))

    def _standardize(self, inputs: Array) -> Array:
        return np.asarray((inputs - self.criteria.equilibrium.input) / self._kernels.scale)
