"""The asset and cache directories, atomic file writes, and the header of a CSV file."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from uuid import uuid4

from platformdirs import user_cache_path

_WHEEL_ASSETS = Path(__file__).resolve().parent / "_assets"

ASSET_ROOT = _WHEEL_ASSETS if _WHEEL_ASSETS.is_dir() else _WHEEL_ASSETS.parents[2]
"""The directory of `platformio.ini`, `firmware/` and `models/`, in a wheel and in a checkout."""

CACHE_DIRECTORY = user_cache_path("mpc2c")

# A spreadsheet may split at a semicolon or a tab even inside quotes, and trims spaces and quotes.
_FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+\-@])""")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write a temporary file and rename it, so that `path` is never partially written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid4().hex}.partial")
    try:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def escape_csv_text(text: str) -> str:
    """Put an apostrophe before anything that a spreadsheet would evaluate as a formula."""
    return _FORMULA_START.sub("'", text)


def format_csv_header(leading: Sequence[str], names: Sequence[str], trailing: Sequence[str]) -> str:
    """Return a line with the user's `names` between mpc2c's own columns, which a clash renames."""

    def make_unique(name: str) -> str:
        return make_unique(f"{name}_") if name in names else name

    cells = [*map(make_unique, leading), *map(escape_csv_text, names), *map(make_unique, trailing)]
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(cells)
    return line.getvalue()
