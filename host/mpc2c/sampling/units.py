"""Compare the unit that a log's header states with the unit that the problem declares."""

import math
import re
import unicodedata
from functools import cache
from typing import Any

_SEPARATOR = re.compile(r"[\s·⋅]|(?<!\*)\*(?!\*)|(?<=[^\W_])[.-](?=[^\W\d_])")
_BARE_EXPONENT = re.compile(r"(?<=[^\W\d_])(?=-?\d)")  # as in m/s2 and s-1
_INTEGER = re.compile(r"(?<![\d.])\d+(?![\d.])")


def describe_unit_mismatch(actual: str, expected: str) -> str | None:
    """Return how to convert values in `actual` to `expected`, or None if the units are equal.

    Units that pint cannot parse are equal only if their symbols are the same.
    """
    if actual == expected:
        return None
    actual, expected = _normalize_unit(actual), _normalize_unit(expected)
    definitions = _resolve_unit(actual), _resolve_unit(expected)
    if definitions[0] is None or definitions[1] is None:
        if actual.replace(" ", "") == expected.replace(" ", ""):
            return None
        return "convert the column if they differ"
    (base, scale, offset), (expected_base, expected_scale, expected_offset) = (
        definitions[0],
        definitions[1],
    )
    if base != expected_base or not math.isclose(offset, expected_offset):
        return "convert the column"
    factor = scale / expected_scale
    return None if math.isclose(factor, 1) else f"multiply the column by {factor:.9g}"


def _normalize_unit(text: str) -> str:
    """Write products with spaces and powers with `^`, as in `N m s^-1`."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").replace("**", "^")
    return _BARE_EXPONENT.sub("^", _SEPARATOR.sub(" ", text))


def _resolve_unit(text: str) -> tuple[Any, float, float] | None:
    """Return the unit's base units, scale and offset, or None if pint does not know it.

    Base units keep the radian, which tells rad/s from Hz. Dimensionality alone does not.
    """
    registry = _create_registry()
    try:
        # With floats, a tower of exponents overflows at once instead of exhausting memory.
        unit = registry.parse_units(_INTEGER.sub(r"\g<0>.0", text))
        zero, one = (registry.Quantity(value, unit).to_root_units() for value in (0.0, 1.0))
    except Exception:  # pint's parser raises many unrelated types.
        return None
    scale = one.magnitude - zero.magnitude
    return (one.units, scale, zero.magnitude) if scale else None


@cache
def _create_registry() -> Any:
    from pint import UnitRegistry  # Deferred, because it is slow to load.

    registry: Any = UnitRegistry(on_redefinition="ignore")
    registry.define("Nm = newton * meter")  # pint's own Nm is a yarn count.
    registry.define("Nms = newton * meter * second")  # Otherwise the plural of Nm.
    registry.define("@alias revolution = rev")
    registry.define("@alias revolutions_per_minute = RPM")
    return registry
