"""Read a CSV log whose columns are named after a problem's inputs and outputs."""

import csv
import math
import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from mpc2c.errors import InputError
from mpc2c.files import escape_csv_text
from mpc2c.sampling.units import describe_unit_mismatch
from mpc2c.signals import Array, Signal

MAX_LOG_BYTES = 200 << 20

_TIMESTAMP = re.compile(r"^\d\d:\d\d:\d\d\.\d{3} -?> ?")  # Arduino's and PlatformIO's monitors
_COMMENT = re.compile(r"\s*#(?![A-Z#][A-Z#/]\S*[,;\t])")  # but not a spreadsheet's #N/A or #REF!
_NAME_WITH_UNIT = re.compile(r"(.+?)\s*(?:\[(.*)\]|\((.*)\))")
_THOUSANDS_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_MAX_HEADER_LINE = 1_000  # lines of titles or boot text


class HasSignals(Protocol):
    @property
    def inputs(self) -> Sequence[Signal]: ...
    @property
    def outputs(self) -> Sequence[Signal]: ...


@dataclass(frozen=True, eq=False)
class Log:
    inputs: Array
    outputs: Array
    lines: Array
    """Each row's line number in the file, from 1."""
    comment_count: int = 0
    """The number of lines after the header that start with `#`, and so were skipped."""


def require_log_size(path: Path | str) -> None:
    """Raise InputError, without reading the file, if it is too large or its size is unknown."""
    status = Path(path).stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not a regular file: give --data the path of a CSV file")
    if status.st_size > MAX_LOG_BYTES:
        raise InputError(f"{path}: the file exceeds {MAX_LOG_BYTES >> 20} MB: shorten it")


def read_log(path: Path | str, problem: HasSignals) -> Log:
    """Parse the log. Other columns, empty rows, `#` comments and any preamble are ignored."""
    signals = [*problem.inputs, *problem.outputs]
    try:
        require_log_size(path)
        # A board's boot text is not UTF-8, and a replaced byte never parses as a digit.
        text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from error
    lines = [_TIMESTAMP.sub("", line) for line in text.split("\n")]
    try:
        header_index, delimiter, header = _find_header(lines, signals)
        columns = [_find_column(header, signal, signals, header_index + 1) for signal in signals]
        rows, comment_count = _read_rows(lines, header_index + 1, delimiter, header, columns)
        values = _parse_values(rows, signals, delimiter)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    input_count = len(problem.inputs)
    return Log(
        values[:, :input_count], values[:, input_count:], np.array(list(rows)), comment_count
    )


def _find_header(lines: list[str], signals: list[Signal]) -> tuple[int, str, list[str]]:
    """Return the index, delimiter and cells of the first line that names every signal."""
    max_match_count, diagnosis = 0, ""
    for index, line in enumerate(lines[:_MAX_HEADER_LINE]):
        for delimiter in ",;\t| ":
            line = line.removeprefix("#").lstrip(" ")[: csv.field_size_limit()]
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip() for cell in cells]
            missing = [s.name for s in signals if not _match_columns(header, s, signals)]
            if not missing:
                return index, delimiter, header
            if len(signals) - len(missing) > max_match_count:
                max_match_count = len(signals) - len(missing)
                diagnosis = f"line {index + 1}: the header has no column {', '.join(missing)}"
    names = ", ".join(signal.name for signal in signals)
    diagnosis = diagnosis or "line 1: found no header"
    raise InputError(f"{diagnosis}. Save it as UTF-8 CSV with a header that names {names}")


def _match_columns(header: list[str], signal: Signal, signals: list[Signal]) -> dict[int, str]:
    """Map each column named `signal` to its stated unit, or "". Exact names take precedence."""
    spellings = {signal.name, escape_csv_text(signal.name).strip()}
    if exact_matches := {index: "" for index, cell in enumerate(header) if cell in spellings}:
        return exact_matches
    signal_names = {other.name for other in signals}
    units = {}
    for index, cell in enumerate(header):
        parts = _NAME_WITH_UNIT.fullmatch(cell)
        for name, unit in [
            (cell, ""),
            *([(parts[1], parts[2] or parts[3] or "")] if parts else []),
        ]:
            if not {cell, name} & (signal_names - {signal.name}) and _normalize_name(
                name
            ) == _normalize_name(signal.name):
                units[index] = unit
    return units


def _normalize_name(text: str) -> str:
    return re.sub(r"[\s_*·.-]", "", text).casefold()


def _find_column(header: list[str], signal: Signal, signals: list[Signal], line: int) -> int:
    (column, unit), *duplicates = _match_columns(header, signal, signals).items()
    if duplicates:
        raise InputError(f"line {line}: several columns are named {signal.name}: keep one")
    if unit and signal.unit and (remedy := describe_unit_mismatch(unit, signal.unit)):
        raise InputError(
            f"line {line}: the column {signal.name} is in {unit}, and the problem's unit is"
            f" {signal.unit}: {remedy}, and change the unit in its name"
        )
    return column


def _read_rows(
    lines: list[str], first_index: int, delimiter: str, header: list[str], columns: list[int]
) -> tuple[dict[int, list[str]], int]:
    """Return the cells in `columns` by line number, and the number of comment lines."""
    field_count = max(index for index, cell in enumerate(header) if cell) + 1
    data = ["" if _COMMENT.match(line) else line for line in lines[first_index:]]
    comment_count = data.count("") - lines[first_index:].count("")
    reader = csv.reader(data, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = {}, first_index + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and cells != header:
                if len(cells) < field_count or any(cells[len(header) :]):
                    raise InputError(
                        f"line {line}: {len(cells)} fields where the header has {field_count}, in"
                        f" {lines[line - 1][:60]!r}: correct or delete that line"
                    )
                rows[line] = [cells[column] for column in columns]
            line = first_index + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line}: {error}: correct its quotation marks") from error
    if comment_count and not rows:
        raise InputError(
            f"every row after the header starts with #, which marks a comment ({comment_count:,} "
            "rows). `mpc2c monitor` marks the steps with the controller off: record with --arm. "
            "In another log, remove the #"
        )
    if not rows:
        raise InputError(f"line {first_index}: no rows follow the header: log a longer run")
    return rows, comment_count


def _parse_values(rows: dict[int, list[str]], signals: list[Signal], delimiter: str) -> Array:
    cells = [cell for row in rows.values() for cell in row]
    # A comma is a decimal mark if no number has a point and at least one is unlike 1,234.
    has_decimal_comma = not any("." in cell for cell in cells) and any(
        "," in cell and (delimiter == ";" or not _THOUSANDS_GROUPED.fullmatch(cell))
        for cell in cells
    )
    translation = str.maketrans(
        {"\N{MINUS SIGN}": "-", "_": "?", ",": "." if has_decimal_comma else ","}
    )
    values = np.array([_parse_float(cell.translate(translation)) for cell in cells]).reshape(
        len(rows), -1
    )
    for row, column in np.argwhere(~np.isfinite(values))[:1]:
        line = list(rows)[row]
        cell = rows[line][column]
        cause = f"{cell[:40]!r}, not a finite number" if cell else "empty"
        remedy = (
            "use one decimal mark and no grouping" if "," in cell else "correct or delete that line"
        )
        raise InputError(f"line {line}: {signals[column].name} is {cause}: {remedy}")
    return values


def _parse_float(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan
