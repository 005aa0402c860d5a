"""Executes stages in a run directory, and decides which stored results can be reused."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, is_dataclass
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Self

from mpc2c.errors import CheckError, InputError
from mpc2c.files import ASSET_ROOT
from mpc2c.interrupts import propagate_interrupts, raise_if_interrupted
from mpc2c.pipeline.directory import (
    RunDirectory,
    encode_json,
    find_unused_path,
    hash_file,
    hash_json,
    requires_rollback,
    to_json_value,
)
from mpc2c.pipeline.inputs import Fingerprint, PipelineInput
from mpc2c.pipeline.observer import Observer
from mpc2c.pipeline.options import Options, format_flags, get_flag
from mpc2c.pipeline.result import SUMMARY_FILE, StageResult
from mpc2c.pipeline.resume import NETWORK_FILE, FileCheckpoint, preserve_network
from mpc2c.pipeline.stages import HIL_STAGES, TARGET_STAGES, Stage, get_stages

if TYPE_CHECKING:
    from mpc2c.loop.criteria import ConvergenceCriteria

SUMMARY_FORMAT = 1
PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]

_MANIFEST_KEYS = {
    "message": "line",
    "metrics": "figures",
    "reasons": "reasons",
    "is_fatal": "blocks",
    "input_key": "key",
    "revision": "revision",
    "dependencies": "needs",
    "files": "files",
    "is_complete": "finished",
    "duration_s": "seconds",
}
"""The manifest key under which each field of `StageRecord` is stored."""


@dataclass
class StageRecord(StageResult):
    input_key: str = ""
    """A digest of the stage's options and, if it uses the firmware, of the rig."""
    revision: str = ""
    """A digest of the source code and the CasADi expressions that produced the result."""
    dependencies: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    is_complete: bool = False
    duration_s: float = 0.0

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _MANIFEST_KEYS.items()}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        entry = {"revision": "", **entry}
        return cls(**{name: entry[key] for name, key in _MANIFEST_KEYS.items()})


class Runner:
    """Runs the stages of one command. A stored result is in one of three states.

    Up to date: it is reused.
    Outdated: its code changed, or one of its files did. It stays until its stage runs again.
    Invalid: its problem or options changed. It is discarded when the command first writes.

    Before the results of a controller that passed validation are discarded, they are archived.
    """

    def __init__(
        self,
        source: PipelineInput,
        options: Options,
        directory: RunDirectory,
        observer: Observer,
        summarize: Callable[[Runner], dict[str, Any]],
    ) -> None:
        self.source, self.options = source, options
        self.directory, self.observer = directory, observer
        self.stages = get_stages(source.kind)
        self.records: dict[str, StageRecord] = {}
        """The results that are not invalid, in the order of execution."""
        self.executed_stages: list[str] = []
        self.resources = ExitStack()
        self.shared: dict[str, Any] = {}
        """In-memory values that stages pass to later ones, such as the link to the target."""
        self._summarize = summarize
        self._stale_reasons: dict[str, str] = {}
        self._current_record = StageRecord()
        self._is_archived = False
        for path in (source.path, options.data):
            if path and directory.is_tracked(Path(path)):
                raise InputError(f"{path} is a result in {directory.path}: choose another -o")
        if options.multimodal is not None and source.kind != "mpc":
            raise InputError(f"{source.name} is not an MPC: omit --multimodal and --no-multimodal")
        self._input_keys = {name: self._compute_input_key(s) for name, s in self.stages.items()}
        self._initial_records = _read_records(directory)
        self._load_records()

    @cached_property
    def solver(self) -> Any:
        """The solver that all stages share, or None for an imported network."""
        return self.source.create_solver(self.options.multimodal)

    @cached_property
    def criteria(self) -> ConvergenceCriteria:
        """The MPC's convergence criteria, which all stages share."""
        from mpc2c.loop.criteria import estimate_convergence_criteria

        return estimate_convergence_criteria(self.source.problem, self.solver)

    def open_checkpoint(self, initial_network_digest: str) -> FileCheckpoint:
        """Return the checkpoint for training's inputs, which do not include its time limit."""
        input_key = self._compute_input_key(self.stages["train"], ignored_option="time_limit")
        revision = [self.source.expression_digest, hash_source_tree(PACKAGE_DIRECTORY)]
        key = hash_json([input_key, revision, initial_network_digest])
        return FileCheckpoint(self.directory, key, self.observer.note)

    def _compute_input_key(self, stage: Stage, ignored_option: str = "") -> str:
        names = [name for name in stage.option_names if name != ignored_option]
        values = {name: self.options.get_cache_value(name) for name in names}
        if stage.uses_firmware and is_dataclass(rig := self.source.rig):
            values["rig"] = asdict(rig)  # type: ignore[arg-type]
        return hash_json({name: value for name, value in values.items() if value is not None})

    def _compute_revision(self, stage: Stage) -> str:
        if stage.creates_controller:
            return ""
        source_paths = [PACKAGE_DIRECTORY]
        if stage.uses_firmware:
            source_paths += [ASSET_ROOT / "firmware", ASSET_ROOT / "platformio.ini"]
        return hash_json([self.source.expression_digest, *map(hash_source_tree, source_paths)])

    def _load_records(self) -> None:
        """Classify the stored results, and note why each stale one is stale."""
        if not self._initial_records:
            return
        state = self.directory.state
        stored_options = Options.merge(state["options"], {})
        is_same_problem = self._is_same_problem()
        for name, record in self._initial_records.items():
            if not is_same_problem or name not in self.stages:
                self._stale_reasons[name] = f"{self.source.name} is not the problem they came from"
                continue
            stage = self.stages[name]
            changed_options = [
                get_flag(option)
                for option in stage.option_names
                if getattr(stored_options, option) != getattr(self.options, option)
            ]
            if "fingerprint" not in state:
                self._upgrade_record(stage, record, has_same_options=not changed_options)
            if record.input_key != self._input_keys[name]:
                other_input = "the rig or the target" if stage.uses_firmware else "the --data log"
                self._stale_reasons[name] = (
                    f"{' and '.join(changed_options) or other_input} changed"
                )
            elif record.is_complete and all(d in self.records for d in record.dependencies):
                self.records[name] = record
                if reason := self._find_outdated_reason(stage, record):
                    self._stale_reasons[name] = reason
        if self.records.keys() != self._initial_records.keys():
            self._invalidate_report()

    def _is_same_problem(self) -> bool:
        state, fingerprint = self.directory.state, self.source.fingerprint
        if fingerprint is None:
            return False
        if stored := state.get("fingerprint"):
            return fingerprint.matches(Fingerprint(stored["structure"], stored["checksums"]))
        return (
            state["model"] == self.source.name
            and self._initial_records.keys() <= self.stages.keys()
            and self.source.matches_stored_results(self.directory)
        )

    def _upgrade_record(self, stage: Stage, record: StageRecord, has_same_options: bool) -> None:
        """Convert a record from a manifest with no fingerprint, whose keys include source code."""
        record.input_key = self._input_keys[stage.name] if has_same_options else ""
        if stage.creates_controller:
            record.dependencies = list(stage.dependencies)
        elif stage.name == "report":
            record.dependencies = get_report_dependencies(record.dependencies)

    def _find_outdated_reason(self, stage: Stage, record: StageRecord) -> str | None:
        for file in record.files:
            if not self.directory.is_unmodified(file):
                return f"{file} was modified or deleted"
        if record.revision != self._compute_revision(stage):
            return "mpc2c, a library or the problem's expressions changed"
        return next(filter(None, map(self._stale_reasons.get, record.dependencies)), None)

    def is_up_to_date(self, name: str) -> bool:
        is_fresh = name in self.executed_stages or name not in self._stale_reasons
        return name in self.records and is_fresh

    def require_no_conflict(self, stage_names: Iterable[str]) -> None:
        """Raise InputError if a file of the user's has a name that one of the stages writes."""
        files = [file for name in stage_names for file in self.stages[name].output_files]
        self.directory.require_no_conflict([SUMMARY_FILE, *files])

    def run_stage(
        self, name: str, *, force: bool = False, dependencies: Iterable[str] = (), **arguments: Any
    ) -> StageRecord:
        """Return the stage's result, executing it unless it is up to date and `force` is False.

        `dependencies` adds to those in the stage table. `arguments` go to the stage function, and
        are not part of its input key.
        """
        if self.is_up_to_date(name) and not force:
            record = self.records[name]
            self.observer.finished(name, record.message, not record.reasons, None)
            return record
        self.observer.started(name)
        start_time = time.perf_counter()
        stage = self.stages[name]
        self.executed_stages.append(name)
        record = self._current_record = StageRecord(
            input_key=self._input_keys[name],
            revision=self._compute_revision(stage),
            dependencies=[*stage.dependencies, *dependencies],
        )
        function = resolve_name(f"mpc2c.pipeline.stages.{stage.function}")
        try:
            result, record.is_complete = function(self, **arguments), True
        except CheckError as error:
            result = StageResult("could not finish", reasons=[str(error)], is_fatal=True)
        raise_if_interrupted()
        vars(record).update(to_json_value(vars(result)))
        record.duration_s = time.perf_counter() - start_time
        self._register_current_record()
        self.save_state()
        self.observer.finished(name, record.message, not record.reasons, record.duration_s)
        return record

    def resume_files(self) -> list[str]:
        """Take over and return the files of an earlier attempt at the running stage."""
        record, earlier = self._current_record, self._initial_records.get(self.executed_stages[-1])
        if earlier and (earlier.input_key, earlier.revision) == (record.input_key, record.revision):
            record.files = list(filter(self.directory.is_unmodified, earlier.files))
        return list(record.files)

    def write_files(self, files: Mapping[str, str | bytes]) -> None:
        """Write output files of the running stage."""
        raise_if_interrupted()  # An interrupted solve may have been counted as a failed one.
        self.directory.require_no_conflict(files)
        if self._register_current_record():
            self.save_state()
        record = self._current_record
        record.files += [name for name in files if name not in record.files]
        self._update_directory_state()
        self.directory.write_files(files)

    def track_file(self, name: str) -> None:
        """Count a file that an external tool wrote among the running stage's output files."""
        self.directory.track_file(name)
        self._current_record.files.append(name)

    def _register_current_record(self) -> bool:
        """Replace the running stage's previous result. Return False if that was already done."""
        name = self.executed_stages[-1]
        if self.records.get(name) is self._current_record:
            return False
        self._discard_records([name])
        if name != "simulate":  # The report shows every other stage.
            self._invalidate_report()
        self.records[name] = self._current_record
        return True

    def _invalidate_report(self) -> None:
        """Discard the report, or mark it outdated if the validation that it shows still stands."""
        if report := self.records.get("report"):
            if "validate" in report.dependencies:
                report.revision, self._stale_reasons["report"] = "", "another stage changed"
            else:
                self._discard_records(["report"])

    def discard_outdated_records(self) -> None:
        self._discard_records([name for name in self.records if not self.is_up_to_date(name)])

    def _discard_records(self, names: list[str]) -> None:
        """Remove the named results and all that depend on them."""
        for name, record in list(self.records.items()):
            if name in names or not all(d in self.records for d in record.dependencies):
                del self.records[name]

    def build_summary(self) -> dict[str, Any]:
        return to_json_value(self._summarize(self))

    def save_state(self) -> None:
        """Make the directory agree with `records`, and write the manifest and the summary."""
        self._archive_superseded_controller()
        retained = {SUMMARY_FILE, *(file for r in self.records.values() for file in r.files)}
        if "train" in self.stages and NETWORK_FILE not in retained:
            preserve_network(self.directory)
        self.directory.remove_files(self.directory.digests.keys() - retained)
        self._update_directory_state()
        self.directory.write_files({SUMMARY_FILE: encode_json(self.build_summary())})

    def _archive_superseded_controller(self) -> None:
        validation = self._initial_records.get("validate")
        if self._is_archived or not validation or validation.reasons or not validation.is_complete:
            return
        replaced = {n for n, old in self._initial_records.items() if self.records.get(n) is not old}
        # Firmware that is rebuilt in place, for another target or rig, supersedes nothing.
        if replaced & {"validate", "export"} or "build" in replaced - self.records.keys():
            names = ("read", "train", "quantize", "validate", "export", "build")
            reason = next(filter(None, map(self._stale_reasons.get, names)), "the options changed")
            self.directory.archive_initial_files(reason)
            self._is_archived = True

    def _update_directory_state(self) -> None:
        fingerprint = self.source.fingerprint
        self.directory.state = {
            "model": self.source.name,
            "subject": self.source.expression_digest,
            "fingerprint": fingerprint
            and {"structure": fingerprint.structure, "checksums": fingerprint.checksums},
            "options": self.options.get_non_defaults(),
            "stages": {name: record.to_json() for name, record in self.records.items()},
        }


def build_run_summary(runner: Runner) -> dict[str, Any]:
    """Return the content of `summary.json` for an MPC, a program or a converted network."""
    records = {
        name: record
        for name, record in runner.records.items()
        if (record.is_complete or record.reasons) and name not in ("report", "simulate")
    }
    # Validation decides after a failed rank check, unless an output is undetermined.
    decisive = [record for name, record in records.items() if name != "check" or record.is_fatal]
    reasons = [reason for record in decisive for reason in record.reasons]
    summary: dict[str, Any] = {
        "format": SUMMARY_FORMAT,
        "model": runner.source.name,
        "kind": runner.source.kind,
        "passed": False if reasons else True if "validate" in records else None,
        "reasons": reasons,
        "options": runner.options.get_non_defaults(),
    }
    for name, record in records.items():
        summary.setdefault("hil" if name in HIL_STAGES else name, {}).update(record.metrics)
    return summary


@contextmanager
def open_runner(
    source: PipelineInput,
    output_directory: Path,
    given_options: Mapping[str, Any],
    observer: Observer,
    *,
    use_defaults: bool = False,
    summarize: Callable[[Runner], dict[str, Any]] = build_run_summary,
) -> Iterator[Runner]:
    """Lock `output_directory`, merge its remembered options, and yield a runner for it."""
    explicit = Options.merge({}, given_options).get_non_defaults()  # Fails before any write.
    with RunDirectory(output_directory, observer.note) as directory:
        # A two-scale run stores a null fingerprint, or no state at all.
        holds_twoscale = not directory.state.get("fingerprint", directory.state.get("subject"))
        if SUMMARY_FILE in directory.digests and holds_twoscale != (source.kind == "twoscale"):
            raise InputError(f"{output_directory} holds another command's run: choose another -o")
        remembered = {} if use_defaults else _get_remembered_options(directory, source)
        options = Options.merge(remembered, given_options)
        if retained := {k: v for k, v in options.get_non_defaults().items() if k not in explicit}:
            observer.note(
                f"Using the remembered {format_flags(retained)} (--defaults resets them)."
            )
        with propagate_interrupts():  # Matching a stored run to the problem may solve it.
            runner = Runner(source, options, directory, observer, summarize)
        try:
            with propagate_interrupts(), runner.resources:
                yield runner
            runner.save_state()
        except Exception as error:
            if requires_rollback(error):
                _recover_expensive_results(runner)
            raise


def _recover_expensive_results(runner: Runner) -> None:
    """Before a rollback, copy the run elsewhere if it has a new network or unfinished sampling."""
    new_records = {n: r for n, r in runner.records.items() if n in runner.executed_stages}
    has_network = "train" in new_records and new_records["train"].is_complete
    has_shards = "sample" in new_records and not new_records["sample"].is_complete
    if not (has_network or has_shards):
        return
    path = runner.directory.path.resolve()
    destination = find_unused_path(Path(f"{path}-recovered-{n}") for n in count(1))
    try:
        runner.directory.copy_current_files(destination)
    except OSError as error:
        runner.observer.note(f"Cannot save the new results in {destination}: {error.strerror}.")
    else:
        runner.observer.note(
            f"{runner.directory.path} is unchanged, and this command's results are in "
            f"{destination}: pass that as -o to continue from them."
        )


def _get_remembered_options(directory: RunDirectory, source: PipelineInput) -> dict[str, Any]:
    if directory.state.get("model") != source.name:
        return {}
    records, options = _read_records(directory), dict(directory.state["options"])
    was_reached = any(records[name].is_complete for name in TARGET_STAGES if name in records)
    if not was_reached and (options.get("target") == "esp32" or "port" in options):
        options.pop("target", None)  # An unreachable board would fail every later command.
        options.pop("port", None)
    return options


def _read_records(directory: RunDirectory) -> dict[str, StageRecord]:
    try:
        entries = directory.state.get("stages", {})
        return {name: StageRecord.from_json(entry) for name, entry in entries.items()}
    except TypeError, AttributeError, KeyError:
        raise directory.make_corruption_error() from None


def get_report_dependencies(stage_names: Iterable[str]) -> list[str]:
    """Return the stages with which a report is discarded: `validate` alone, once it has run."""
    names = [name for name in stage_names if name not in ("simulate", "report")]
    return ["validate"] if "validate" in names else names


@cache
def hash_source_tree(root: Path) -> str:
    """Digest a file, or all files under a directory except hidden ones and Python's caches."""
    paths = [root] if root.is_file() else sorted(root.rglob("*"))
    return hash_json(
        {
            path.relative_to(root).as_posix(): hash_file(path)
            for path in paths
            if path.is_file()
            and not any(
                part.startswith((".", "__pycache__")) for part in path.relative_to(root).parts
            )
        }
    )
