"""Signals (named physical quantities with ranges), and seeded random sampling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
"""A batch has one row per sample."""


@dataclass(frozen=True)
class Signal:
    name: str
    unit: str = ""
    low: float = -np.inf
    high: float = np.inf
    periodic: bool = False
    """An angle in radians: values that differ by a multiple of 2 pi are equivalent."""


def get_bounds(signals: Sequence[Signal]) -> tuple[Array, Array]:
    low, high = [signal.low for signal in signals], [signal.high for signal in signals]
    return np.array(low, float), np.array(high, float)


def get_half_widths(signals: Sequence[Signal]) -> Array:
    low, high = get_bounds(signals)
    return (high - low) / 2


def wrap_angle(angle: Array) -> Array:
    """Return the equivalent angle in [-pi, pi)."""
    return angle - 2 * np.pi * np.floor(angle / (2 * np.pi) + 0.5)


def sample_uniform(signals: Sequence[Signal], count: int, rng: np.random.Generator) -> Array:
    """Sample the box of the signals' ranges uniformly. Shape (count, signals)."""
    return rng.uniform(*get_bounds(signals), (count, len(signals)))


def make_rng(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    """Return an independent stream for each `purpose`, so that test and training data differ."""
    spawn_key = (*purpose.encode(), *indices)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))
