"""Callbacks through which the pipeline reports its progress."""


class Observer:
    """Ignores every event. Subclass it and override the events of interest."""

    def note(self, text: str) -> None:
        """Called with a message for the user, such as a default that was chosen."""

    def started(self, stage: str) -> None:
        """Called before a stage executes. An up-to-date stage does not execute."""

    def progress(self, task: str, done: int, total: int) -> None:
        """Called when `done` of the `total` units of the running stage's `task` are complete."""

    def finished(self, stage: str, line: str, passed: bool, seconds: float | None) -> None:
        """Called with a stage's one-line result. `seconds` is None if it was up to date."""
