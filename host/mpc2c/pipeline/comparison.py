"""Compare run directories, reading only their stored results."""

import os
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

from mpc2c.errors import InputError
from mpc2c.files import write_atomically
from mpc2c.pipeline.directory import read_npz
from mpc2c.pipeline.result import SUMMARY_FILE, Result
from mpc2c.report import comparison
from mpc2c.report.charts import replace_unprintable

PLOT_FILE = "comparison.png"


@dataclass(frozen=True)
class RunComparison:
    table: dict[str, list[str]]
    """For each row's label, one cell per run."""
    notes: list[str]
    plot: Path | None
    """The PNG file, or None if no run has anything to plot."""

    def __str__(self) -> str:
        lines = [*self.notes, *([f"See {self.plot}"] if self.plot else [])]
        return "\n".join(
            [*comparison.align_table(self.table), "", *map(replace_unprintable, lines)]
        )


def compare(*runs: str | Path | Result, output: str | Path | None = None) -> RunComparison:
    """Tabulate and plot run directories, or the results of `run` and `convert`.

    `output` is the plot's PNG file or its directory; by default the current directory.
    """
    if not runs or not all(isinstance(run, str | Path | Result) for run in runs):
        raise InputError("compare takes one run directory per argument, as in compare('a', 'b')")
    directories = [run.folder if isinstance(run, Result) else Path(run) for run in runs]
    columns = [_read_run(directory) for directory in directories]
    table, notes = comparison.build_table(columns), comparison.list_notes(columns)
    png, plot_path = comparison.render_png(columns), None
    if png:
        plot_path = _choose_plot_path(Path(output or "."), directories)
        write_atomically(plot_path, png)
    return RunComparison(table, notes, plot_path)


def _read_run(directory: Path) -> comparison.ComparedRun:
    try:
        summary = Result.load(directory).summary
    except InputError:
        raise InputError(
            f"{str(directory)!r} is not a run directory: it has no valid {SUMMARY_FILE}"
        ) from None
    if not {"model", "kind", "passed"} <= summary.keys():
        raise InputError(f"{str(directory)!r} was not written by `mpc2c run` or `mpc2c convert`")
    try:
        arrays = read_npz(directory / "validation.npz")
    except OSError, ValueError, EOFError, BadZipFile:
        arrays = {}  # The notes then report that the run has no response.
    return comparison.ComparedRun(str(directory), summary, arrays)


def _choose_plot_path(output: Path, directories: list[Path]) -> Path:
    """Refuse a path in one of `directories`, and any existing file but an earlier plot."""
    path = output / PLOT_FILE if output.is_dir() or not output.suffix else output
    if path.suffix.lower() != ".png":
        raise InputError(f"-o takes a directory or a .png file, not {str(output)!r}")
    if any(path.resolve().is_relative_to(directory.resolve()) for directory in directories):
        raise InputError(f"{str(path)!r} is inside a compared run directory: choose another -o")
    if os.path.lexists(path) and not comparison.is_comparison_png(path):
        raise InputError(
            f"{str(path)!r} was not written by `mpc2c compare`, which will not overwrite it: "
            "move it, or choose another -o"
        )
    return path
