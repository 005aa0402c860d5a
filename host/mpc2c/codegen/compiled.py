"""The exported C, compiled for the host, for fast evaluation of batches."""

import ctypes

import numpy as np

from mpc2c.codegen import render_template
from mpc2c.codegen.library import render_portable_sources
from mpc2c.integer.controller import IntegerController
from mpc2c.integer.network import IntegerNetwork, to_rows
from mpc2c.native import load_library
from mpc2c.signals import Array

# -O3 is half as fast, because it unrolls short dot products before it would vectorize them.
_COMPILER_FLAGS = ("-O2", "-ftree-vectorize", "-fvisibility=hidden")


class CompiledPolicy:
    """Runs the portable C. Each method equals that of `integer` or `controller` with its name."""

    def __init__(self, integer: IntegerNetwork, controller: IntegerController | None = None):
        self.integer, self.controller = (
            integer,
            controller or IntegerController.from_network(integer),
        )
        sources = render_portable_sources(integer, self.controller)
        # One translation unit, so that the compiler can inline the policy into the batch loop.
        sources |= {"policy.inc": sources.pop("policy.c"), "batch.c": render_template("batch.c")}
        self._library = load_library(sources, _COMPILER_FLAGS)

    def __reduce__(self) -> tuple[type, tuple[IntegerNetwork, IntegerController]]:
        return CompiledPolicy, (self.integer, self.controller)

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        outputs, flags = self._call_function("evaluate_batch", points, np.float32)
        return outputs.astype(float), flags

    def evaluate_q(self, points_q: Array) -> tuple[Array, Array]:
        return self._call_function("evaluate_batch_q", points_q, np.int32)

    def __call__(self, points: Array) -> Array:
        return self.evaluate(points)[0]

    def init(self, points: Array) -> tuple[Array, Array]:
        return self._call_init("init_batch", points, np.float32)

    def init_q(self, points_q: Array) -> tuple[Array, Array]:
        return self._call_init("init_batch_q", points_q, np.int32)

    def step(self, state: Array, points: Array) -> tuple[Array, Array, Array]:
        state, outputs, flags = self._call_step("step_batch", state, points, np.float32)
        return state, outputs.astype(float), flags

    def step_q(self, state: Array, points_q: Array) -> tuple[Array, Array, Array]:
        return self._call_step("step_batch_q", state, points_q, np.int32)

    def replace_past_outputs(self, state: Array, past_outputs: Array) -> Array:
        return self.controller.replace_past_outputs(state, past_outputs)

    def _call_init(self, symbol: str, points: Array, dtype: type) -> tuple[Array, Array]:
        inputs = to_rows(points, self.controller.inputs, dtype)
        state = np.empty((*inputs.shape[:-1], self.controller.state_size), np.int32)
        return state, self._call(symbol, state, inputs)

    def _call_step(
        self, symbol: str, state: Array, points: Array, dtype: type
    ) -> tuple[Array, Array, Array]:
        inputs = to_rows(points, self.controller.inputs, dtype)
        state = np.array(state, np.int32, order="C").reshape(
            *inputs.shape[:-1], self.controller.state_size
        )
        outputs: Array = np.empty((*inputs.shape[:-1], len(self.integer.outputs)), dtype)
        return state, outputs, self._call(symbol, state, inputs, outputs)

    def _call_function(self, symbol: str, points: Array, dtype: type) -> tuple[Array, Array]:
        inputs = self.integer.to_input_array(points, dtype)
        outputs: Array = np.empty((*inputs.shape[:-1], len(self.integer.outputs)), dtype)
        return outputs, self._call(symbol, inputs, outputs)

    def _call(self, symbol: str, *arrays: Array) -> Array:
        """Call a batch function on `arrays`, and return the flags."""
        flags = np.empty(arrays[0].shape[:-1], np.int32)
        pointers = (ctypes.c_void_p(array.ctypes.data) for array in (*arrays, flags))
        self._library[symbol](ctypes.c_size_t(flags.size), *pointers)
        return flags
