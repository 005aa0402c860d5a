"""The hidden layer widths that a search may try, by the problem's size and the options."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from mpc2c.codegen.cost import cost
from mpc2c.errors import InputError
from mpc2c.integer.quantize import quantize
from mpc2c.training.options import TrainOptions
from mpc2c.training.policy.network import PolicyFamily

Shape = tuple[int, ...]

_USUAL_SIGNAL_COUNT = 10  # of inputs and twice the outputs: with more, layers are wider


def get_size_key(shape: Shape) -> tuple[int, int]:
    """Return a key that sorts shapes in the order of growth."""
    return len(shape), sum(shape)


def list_shapes(family: PolicyFamily, usual: Sequence[Shape], options: TrainOptions) -> list[Shape]:
    """Return the shapes within the budget, the last of them narrowed until it fits."""

    @cache
    def count_instructions(shape: Shape) -> int:
        untrained = family.create_policy(shape, np.random.default_rng(0)).to_network()
        return cost(quantize(untrained, tolerance=1)).instructions

    signal_count = len(family.template.inputs) + 2 * len(family.template.outputs)
    factor, step = max(1, signal_count / _USUAL_SIGNAL_COUNT), 2 if family.symmetry else 1
    shapes = [tuple(step * round(factor * width / step) for width in shape) for shape in usual]
    affordable: list[Shape] = []
    for shape in shapes if options.hidden is None else [options.hidden]:
        cuts = range(0, min(shape, default=1) if options.hidden is None else 1, step)
        narrowed = [tuple(width - cut for width in shape) for cut in cuts]
        best = (
            next((s for s in narrowed if count_instructions(s) <= options.budget), None)
            if options.budget
            else shape
        )
        if best is None and not affordable:
            raise InputError(
                f"the smallest network takes {count_instructions(narrowed[-1])} instructions, over "
                f"budget={options.budget}: raise the budget to that"
            )
        if best is not None and (
            not affordable
            or best == shape
            or count_instructions(best) > count_instructions(affordable[-1])
        ):
            affordable.append(best)
        if best != shape:
            break
    return affordable
