"""Console output: a line for each stage, a progress bar while it runs, and the verdict."""

import time
from contextlib import ExitStack
from threading import Event, Thread
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from mpc2c.pipeline.observer import Observer
from mpc2c.pipeline.result import Result

_OUTPUTS_BY_COMMAND = {
    "sample": ["samples"],
    "train": ["policy.onnx"],
    "quantize": ["integer.json"],
    "export": ["c"],
    "build": ["firmware"],
    "report": ["report.html"],
    "simulate": ["simulation.csv", "simulation.png"],
    "run": ["c", "report.html"],
    "convert": ["c", "report.html"],
    "twoscale": ["plots.png", "control.onnx"],
}


class ConsoleObserver(Observer):
    """Shows the stage, its latest task and its elapsed time, whether or not the stage reports.

    On a terminal that is a progress bar. Otherwise it is a line, after each
    `status_interval_s` without other output.
    """

    def __init__(self, status_interval_s: float = 5) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._progress_bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._task_id = self._progress_bar.add_task("", visible=False)
        self._status_interval_s, self._last_output_time = status_interval_s, time.monotonic()
        self._resources = ExitStack()
        self.started("load")

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._resources.enter_context(self._progress_bar)
        else:
            stop_event = Event()
            thread = Thread(target=self._print_status_lines, args=(stop_event,), daemon=True)
            thread.start()
            self._resources.callback(thread.join)
            self._resources.callback(stop_event.set)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._resources.close()
        if error_type is KeyboardInterrupt:
            self.note("Stopped. Run the same command to resume.")

    def _print_status_lines(self, stop_event: Event) -> None:
        while not stop_event.wait(self._status_interval_s / 10):
            if time.monotonic() - self._last_output_time >= self._status_interval_s:
                self.note(f"{self._status} ({time.monotonic() - self._start_time:.0f} s so far)")

    def note(self, text: str | Text) -> None:
        self._last_output_time = time.monotonic()
        self._console.print(text)

    def started(self, stage: str) -> None:
        self._stage_label, self._start_time = f"{stage:<12} ", time.monotonic()
        self.progress("running", 0, 0)
        self._progress_bar.remove_task(self._task_id)
        self._task_id = self._progress_bar.add_task(self._stage_label, total=None)

    def progress(self, task: str, done: int, total: int) -> None:
        text = f"{self._stage_label}{task}"
        self._status = f"{text}: {done:,} of {total:,}" if total else text
        self._progress_bar.update(
            self._task_id, description=text, completed=done, total=total or None, visible=True
        )

    def finished(self, stage: str, line: str, passed: bool, seconds: float | None) -> None:
        self._progress_bar.update(self._task_id, visible=False)
        status = "up to date" if seconds is None else f"{seconds:.1f} s"
        name = (f"{stage:<12} ", "bold" if passed else "bold red")
        self.note(Text.assemble(name, line, (f" ({status})", "dim")))

    def print_verdict(self, command: str, result: Result) -> None:
        """Print the rank check's findings if relevant, the verdict, and the output paths."""
        explanation = result.folder / "check.txt"
        check_failed = result.summary.get("check", {}).get("verdict") == "fails"
        if (
            "check" in result.summary
            and explanation.exists()
            and (check_failed or command == "check")
        ):
            self.note("\n" + explanation.read_text(encoding="utf-8").rstrip())
        outputs = _OUTPUTS_BY_COMMAND.get(command, [])
        if not result.passed:
            self._console.print("\nFailed.", style="bold red")
            for reason in result.reasons:
                self.note(f"  - {reason}")
            outputs = ["plots.png" if command == "twoscale" else "report.html"]
        elif command in ("run", "convert", "validate", "hil", "twoscale"):
            self._console.print("\nPassed.", style="bold green")
        paths = [result.folder / name for name in outputs]
        if existing_paths := [str(path) for path in paths if path.exists()]:
            self.note(f"See {' and '.join(existing_paths)}")
