"""The memory layout of weights and lookup tables, and the target's size limits."""

from itertools import pairwise

import numpy as np

from mpc2c.errors import InputError
from mpc2c.integer.fixed_point import HALF_BITS, LookupTable
from mpc2c.integer.layers import NeuronGroup
from mpc2c.integer.network import IntegerNetwork
from mpc2c.signals import Array

MAX_LAYER_WIDTH = 1024
MAX_LAYER_COUNT = 64
MAX_DATA_BYTES = 512 * 1024
"""For weights and tables. The rest of the default 1.25 MB flash partition is for the firmware."""
MAX_BUFFER_BYTES = 4 * MAX_LAYER_WIDTH
"""The stack space for a layer's input and output buffers together."""

READ_AHEAD = 4
"""The 16-bit padding entries after the last weight row, which the kernel prefetches and ignores."""

_MAX_LOOKUP_TABLE_KB = 12


def pack_weight_rows(group: NeuronGroup) -> Array:
    """Return an int16 row for each neuron, in multiplication order, padded to whole 32-bit words.

    A 16-bit row is the bias, then the weights. A Q29 row is the operands of the cross sum (the low
    half of the bias, then both halves of each weight), followed by those of the main sum (the high
    halves of the bias and the weights).
    """
    bias_high, bias_low = np.divmod(-group.bias[:, None], 1 << HALF_BITS)
    if group.is_q29:
        pairs = np.stack(group.weight_halves, axis=-1).reshape(len(group), -1)
        packed = np.hstack([bias_low, pairs, bias_high, group.weight_halves[0]])
    else:
        packed = np.hstack([bias_high, group.weight])
    return np.pad(packed, ((0, 0), (0, packed.shape[1] % 2))).astype(np.int16)


def list_lookup_tables(network: IntegerNetwork) -> list[LookupTable]:
    """Return one `LookupTable` for each coefficient array that `network` uses."""
    tables = [feature.lookup_table for feature in network.features]
    tables += [group.lookup_table for group in network.groups]
    return list({table.symbol_name: table for table in tables if table}.values())


def count_data_bytes(network: IntegerNetwork) -> int:
    """Return the size of the weights and the lookup tables."""
    weight_bytes = sum(pack_weight_rows(group).nbytes for group in network.groups) + 2 * READ_AHEAD
    return weight_bytes + sum(
        4 * lookup.stored_words.size for lookup in list_lookup_tables(network)
    )


def fits_in_memory(network: IntegerNetwork) -> bool:
    """A network that passes `check_size_limits` may still be too large in Q21 or Q29."""
    input_bytes = [layer.input_count * (4 if layer.is_q29 else 2) for layer in network.layers]
    buffer_bytes = max(input_bytes[::2]) + max(input_bytes[1::2], default=0)  # Layers alternate.
    return count_data_bytes(network) <= MAX_DATA_BYTES and buffer_bytes <= MAX_BUFFER_BYTES


def check_size_limits(layer_sizes: tuple[int, ...], input_count: int) -> None:
    """Raise `InputError` if a network of these sizes is too large even in Q15."""
    weight_bytes = sum(2 * (inputs + 2) * neurons for inputs, neurons in pairwise(layer_sizes))
    for actual, limit, quantity in (
        (weight_bytes // 1024, MAX_DATA_BYTES // 1024 - _MAX_LOOKUP_TABLE_KB, "kB of weights"),
        (max(*layer_sizes, input_count), MAX_LAYER_WIDTH, "values in one layer"),
        (len(layer_sizes) - 1, MAX_LAYER_COUNT, "layers"),
    ):
        if actual > limit:
            raise InputError(
                f"the network is too large for the ESP32: it has {actual:,} {quantity}, "
                f"and the limit is {limit:,}. Train a smaller one"
            )
