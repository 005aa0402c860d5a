"""Find and execute a model file. Any failure becomes an `InputError` with its line number."""

import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpc2c.errors import InputError, Mpc2cError
from mpc2c.files import ASSET_ROOT
from mpc2c.problem.mpc import MPC
from mpc2c.problem.program import Program
from mpc2c.problem.tracing import explain_casadi_error
from mpc2c.rig.hardware import Rig, check_rig


@dataclass(frozen=True)
class Model:
    name: str
    path: Path
    problem: MPC | Program
    rig: Rig | None = None


def list_built_in_models() -> dict[str, Path]:
    return {path.stem: path for path in sorted((ASSET_ROOT / "models").glob("[!_]*.py"))}


def find_model(name_or_path: str | Path) -> Path:
    if Path(name_or_path).is_file():
        return Path(name_or_path).resolve()
    models = list_built_in_models()
    if str(name_or_path) not in models:
        if Path(f"{name_or_path}.py").is_file():
            raise InputError(f"there is no model {name_or_path}: did you mean {name_or_path}.py?")
        raise InputError(
            f"there is no model file {name_or_path}: give a path, or one of {', '.join(models)}"
        )
    return models[str(name_or_path)]


def load_model(name_or_path: str | Path) -> Model:
    path = find_model(name_or_path)
    namespace = execute_file(path)
    if "problem" not in namespace:
        raise InputError(f"{path.name} defines no `problem`: add `problem = MPC(...)`")
    if not isinstance(namespace["problem"], MPC | Program):
        kind = type(namespace["problem"]).__name__
        raise InputError(f"`problem` in {path.name} must be an MPC or a Program, not {kind}")
    rig_names = [name for name, value in namespace.items() if isinstance(value, Rig)]
    if rig_names and "rig" not in namespace:
        raise InputError(
            f"{path.name} has a Rig named `{rig_names[0]}`, and only `rig` is built: "
            f"add `rig = {rig_names[0]}`, or `rig = None` to drive no motor"
        )
    if namespace.get("rig") is not None:
        check_rig(namespace["rig"], namespace["problem"])
    return Model(path.stem, path, namespace["problem"], namespace.get("rig"))


def execute_file(path: Path) -> dict[str, Any]:
    """Execute a Python file, and return its global namespace."""
    try:
        with _allow_sibling_imports(path.parent):
            return runpy.run_path(str(path), run_name="model")
    except SyntaxError as error:
        name = Path(error.filename or path).name
        if error.lineno is None:
            raise InputError(f"{name} is not UTF-8 Python source: save it as UTF-8") from error
        raise InputError(f"{name}, line {error.lineno}: {error.msg}") from error
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        if error.__cause__:  # the line inside a traced function
            frames += traceback.extract_tb(error.__cause__.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        cause = str(error).strip()
        if not isinstance(error, Mpc2cError):
            summary = f"{type(error).__name__}: {' '.join(cause.split())[:400]}"
            cause = explain_casadi_error(error) or summary
        raise InputError(f"{path.name}{''.join(lines[-1:])}: {cause}") from error


@contextmanager
def _allow_sibling_imports(directory: Path) -> Iterator[None]:
    """Put `directory` on `sys.path`. Its modules are not cached, since they may be edited."""
    loaded_modules, search_path, no_bytecode = set(sys.modules), sys.path, sys.dont_write_bytecode
    sys.path, sys.dont_write_bytecode = [str(directory), *search_path], True
    try:
        yield
    finally:
        sys.path, sys.dont_write_bytecode = search_path, no_bytecode
        sys.path_importer_cache.pop(str(directory), None)
        for name in set(sys.modules) - loaded_modules:
            package, file = name.partition(".")[0], getattr(sys.modules[name], "__file__", None)
            if file and any(
                Path(file).is_relative_to(directory / n) for n in (package, f"{package}.py")
            ):
                del sys.modules[name]
