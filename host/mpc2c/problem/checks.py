"""Validate the user's arguments. `label` is how an error message refers to the argument."""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from math import isfinite
from numbers import Integral
from typing import Any

from mpc2c.errors import InputError


def require_number(value: Any, label: str) -> float:
    try:
        if not isinstance(value, str) and isfinite(float(value)):
            return float(value)
    except TypeError, ValueError, RuntimeError:
        pass
    raise InputError(f"{label} must be a finite number, not {value!r}")


def require_count(value: Any, label: str, maximum: int, minimum: int = 1) -> int:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or not minimum <= int(value) <= maximum:
        raise InputError(f"{label} must be an integer from {minimum} to {maximum}, not {value!r}")
    return int(value)


def require_interval(
    value: Any, label: str, *, allow_unbounded: bool = False
) -> tuple[float, float]:
    """Return (low, high). With `allow_unbounded`, a side may be None or infinite."""
    try:
        low, high = value
        low = float("-inf" if low is None else low)
        high = float("inf" if high is None else high)
    except TypeError, ValueError, RuntimeError:
        raise InputError(f"{label} must be a pair (low, high), not {value!r}") from None
    if low > high:
        raise InputError(f"{label} is reversed: write ({high:g}, {low:g})")
    if not low < high or not (allow_unbounded or isfinite(high - low)):
        raise InputError(f"{label} must be finite with low below high, not ({low:g}, {high:g})")
    return low, high


def require_named_items(
    value: Any, label: str, types: tuple[type, ...], max_count: int
) -> dict[str, Any]:
    """Return `value` as a dict from non-empty names to instances of `types`."""
    type_name = types[0].__name__
    if not isinstance(value, Mapping):
        raise InputError(f'{label} must be a dict such as {{"name": {type_name}(...)}}')
    if len(value) > max_count:
        raise InputError(f"there are {len(value)} {label}, and the limit is {max_count}")
    for name, entry in value.items():
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"the names of {label} must be non-empty strings, not {name!r}")
        if not isinstance(entry, types):
            raise InputError(f"{name!r} in {label} must be a {type_name}(...), not {entry!r}")
    return dict(value)


def make_unknown_name_error(name: Any, kind: str, known: Collection[str]) -> InputError:
    matches = get_close_matches(str(name), list(known), n=1)
    choices = f"choose from {', '.join(known)}" if known else "none is declared"
    remedy = f"did you mean {matches[0]!r}?" if matches else choices
    return InputError(f"there is no {kind} named {name!r}: {remedy}")


def require_known(names: Iterable[Any], kind: str, known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise make_unknown_name_error(name, kind, known)


def require_unique(*groups: Iterable[str]) -> None:
    names = [name for group in groups for name in group]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"the name {name!r} is used twice: rename one")
