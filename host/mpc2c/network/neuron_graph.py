"""A network as a directed acyclic graph of scalar neurons, and its conversion to dense layers.

Units are numbered in order of creation: unit 0 is the constant 1, the inputs follow, and then the
neurons. An affine form (`form`) is a vector with a coefficient for each unit that existed when
the form was created.
"""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from mpc2c.errors import InputError
from mpc2c.network.dense import SMOOTH_RECTIFIERS, Layer, SmoothRectifier
from mpc2c.signals import Array

MAX_UNIT_COUNT = 4_096
_LINEAR_REGION_START = 20.0
"""Above this argument, every smooth rectifier is within 1e-7 of the identity."""

NeuronKind = Literal["clip", "leaky_relu", SmoothRectifier, "tanh", "sigmoid"]
"""In scheduling order: the kinds that have a linear region, and can pass a value through, first."""


@dataclass(frozen=True, eq=False)
class Neuron:
    """An activation of an affine form of earlier units. ReLU is a `clip` to [0, inf)."""

    form: Array
    kind: NeuronKind
    low: float = -np.inf
    high: float = np.inf
    slope: float = 0.0


class NeuronGraph:
    def __init__(self, input_count: int) -> None:
        self.input_count = input_count
        self.neurons: dict[int, Neuron] = {}
        self._check_size()

    def __len__(self) -> int:
        return 1 + self.input_count + len(self.neurons)

    def _check_size(self) -> None:
        if len(self) > MAX_UNIT_COUNT:
            raise InputError(
                f"with over {MAX_UNIT_COUNT:,} neurons it is too large for the chip:"
                " train a smaller network"
            )

    def pad_forms(self, forms: Array) -> Array:
        """Zero-pad the last axis of `forms` to the current unit count."""
        padded = np.zeros((*forms.shape[:-1], len(self)))
        padded[..., : forms.shape[-1]] = forms
        return padded

    def add_neuron(self, neuron: Neuron) -> Array:
        """Append `neuron`, and return the form of its output."""
        self.neurons[len(self)] = neuron
        self._check_size()
        return np.eye(1, len(self), len(self) - 1)[0]

    def add_clip(self, form: Array, low: float, high: float) -> Array:
        """Return the form of `clip(form, low, high)`. Nested clips are merged into one neuron."""
        if low >= high or not form[1:].any():
            return np.array([min(max(form[0], low), high)])
        if np.isinf(low) and np.isinf(high):
            return form
        if inner := self.match_clip(form):
            limits = np.clip([inner.low, inner.high], low, high)
            return self.add_clip(inner.form, *limits)
        return self.add_neuron(Neuron(form, "clip", low, high))

    def match_clip(self, form: Array) -> Neuron | None:
        """If `form` is `gain * clip(...) + shift`, return the equivalent single clip."""
        (units,) = np.nonzero(form[1:])
        neuron = self.neurons.get(int(units[0]) + 1) if len(units) == 1 else None
        if neuron is None or neuron.kind != "clip":
            return None
        gain, shift = form[units[0] + 1], form[0]
        inner_form = gain * neuron.form
        inner_form[0] += shift
        low, high = sorted([gain * neuron.low + shift, gain * neuron.high + shift])
        return Neuron(inner_form, "clip", low, high)

    def find_dependencies(self, forms: Array, stop_units: set[int]) -> dict[int, Neuron]:
        """Return the neurons between `stop_units` and `forms` by unit, in topological order."""
        required = _get_source_units(forms)
        for unit in reversed(self.neurons):
            if unit in required and unit not in stop_units:
                required |= _get_source_units(self.neurons[unit].form)
        required -= stop_units
        return {unit: neuron for unit, neuron in self.neurons.items() if unit in required}


@dataclass(frozen=True)
class _NeuronMapping:
    """A unit as a neuron of a layer: unit = gain * activation(scale * form + shift) + offset."""

    scale: float = 1.0
    shift: float = 0.0
    gain: float = 1.0
    offset: float = 0.0


def build_layers(
    graph: NeuronGraph, output_forms: Array, available: dict[int, Array], low: Array, high: Array
) -> tuple[Layer, ...]:
    """Schedule the neurons into dense layers that compute `output_forms`. The last is linear.

    `available` maps units to forms over (1, the first layer's inputs), and those inputs lie in
    [`low`, `high`]. A unit that skips a layer passes through the linear region of its activation.
    """
    output_forms = graph.pad_forms(output_forms)
    pending = graph.find_dependencies(output_forms, set(available))
    layers = []
    while pending:
        ready = {
            unit: neuron
            for unit, neuron in pending.items()
            if _get_source_units(neuron.form) <= available.keys()
        }
        template = _select_activation(list(ready.values()))
        mappings, forms = {}, []
        for unit, neuron in ready.items():
            form = _substitute_units(neuron.form, available)
            if mapping := _map_neuron(neuron, *_bound_forms(form, low, high), template):
                mappings[unit] = mapping
                forms.append(form)
                del pending[unit]
        live_units = _get_source_units(output_forms).union(
            *(_get_source_units(neuron.form) for neuron in pending.values())
        )
        for unit in sorted(live_units & available.keys()):
            forms.append(available[unit])
            mappings[unit] = _map_passthrough(*_bound_forms(available[unit], low, high), template)

        rows = np.array(forms) * [[mapping.scale] for mapping in mappings.values()]
        rows[:, 0] += [mapping.shift for mapping in mappings.values()]
        layers.append(replace(template, weight=rows[:, 1:], bias=rows[:, 0]))
        low, high = _bound_forms(rows, low, high)
        turning_points = np.clip(template.turning_point, low, high)
        extremes = template.apply_activation(np.array([low, high, turning_points]))
        low, high = np.minimum(extremes.min(axis=0), 0), extremes.max(axis=0)
        available = {
            unit: np.r_[mapping.offset, mapping.gain * unit_vector]
            for (unit, mapping), unit_vector in zip(
                mappings.items(), np.eye(len(rows)), strict=True
            )
        }
    rows = np.array([_substitute_units(form, available) for form in output_forms])
    return (*layers, Layer(rows[:, 1:], rows[:, 0]))


def _get_source_units(forms: Array) -> set[int]:
    return set(np.flatnonzero(np.atleast_2d(forms).any(axis=0)).tolist()) - {0}


def _substitute_units(form: Array, available: dict[int, Array]) -> Array:
    """Rewrite a form over units as a form over (1, the current layer's inputs)."""
    result = np.zeros_like(next(iter(available.values())))
    result[0] = form[0]
    for unit in sorted(_get_source_units(form)):
        result += form[unit] * available[unit]
    return result


def _bound_forms(forms: Array, low: Array, high: Array) -> tuple[Array, Array]:
    center = forms[..., 0] + forms[..., 1:] @ ((low + high) / 2)
    radius = np.abs(forms[..., 1:]) @ ((high - low) / 2)
    return center - radius, center + radius


def _select_activation(ready: list[Neuron]) -> Layer:
    """Return a layer without weights that has the activation of the next layer."""
    first = min(ready, key=lambda neuron: get_args(NeuronKind).index(neuron.kind))
    template = Layer(np.empty((0, 0)), np.empty(0), first.kind, slope=first.slope)
    if first.kind != "clip":
        return template
    for neuron in ready:
        if np.isfinite([neuron.low, neuron.high]).all():
            return replace(template, limits=(neuron.low, neuron.high))
    return replace(template, activation="relu")


def _map_neuron(
    neuron: Neuron, form_min: Array, form_max: Array, layer: Layer
) -> _NeuronMapping | None:
    """Express `neuron` by the activation of `layer`, or return None if that is impossible."""
    low, high = neuron.low, neuron.high
    match neuron.kind, layer.activation:
        case "clip", "relu":
            if np.isfinite(low):
                return _NeuronMapping(1, -low, 1, low)
            return _NeuronMapping(-1, high, -1, high)
        case "clip", "clip":
            form_range = form_max - form_min
            low = low if np.isfinite(low) else high - float(max(high - form_min, form_range))
            high = high if np.isfinite(high) else low + float(max(form_max - low, form_range))
            return _map_passthrough(low, high, layer)
        case "sigmoid", "tanh":
            return _NeuronMapping(0.5, 0, 0.5, 0.5)
    is_same = (neuron.kind, neuron.slope) == (layer.activation, layer.slope)
    return _NeuronMapping() if is_same else None


def _map_passthrough(low: float | Array, high: float | Array, layer: Layer) -> _NeuronMapping:
    """Map [`low`, `high`] into the linear region of the activation of `layer`."""
    low, high = float(low), float(high)
    if layer.activation in ("relu", "leaky_relu", "elu"):
        return _NeuronMapping(1, -low, 1, low)
    if layer.activation in SMOOTH_RECTIFIERS:
        return _NeuronMapping(1, _LINEAR_REGION_START - low, 1, low - _LINEAR_REGION_START)
    if layer.activation != "clip":
        raise InputError(
            f"a skip connection bypasses a {layer.activation} layer, which sequential dense layers"
            " cannot represent: remove the skip connection, or use ReLU there"
        )
    scale = (layer.limits[1] - layer.limits[0]) / (high - low or 1)
    shift = layer.limits[0] - scale * low
    return _NeuronMapping(scale, shift, 1 / scale, -shift / scale)
