"""The files of a PlatformIO project around one controller."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from mpc2c.assets import ROOT
from mpc2c.integer.network import IntegerNetwork
from mpc2c.target.generated import generated_files

if TYPE_CHECKING:
    from mpc2c.problem.mpc import MPC
    from mpc2c.problem.rig import Rig


def project_files(
    library_files: Mapping[str, str],
    integer: IntegerNetwork,
    *,
    name: str = "policy",
    mpc: MPC | None = None,
    rig: Rig | None = None,
) -> dict[str, str]:
    """The whole project, from relative path to text."""
    generated = generated_files(library_files, integer, name, mpc, rig)
    return {**fixed_files(with_rig=rig is not None), **generated}


def fixed_files(with_rig: bool = True) -> dict[str, str]:
    """The part that no controller changes. All code that can drive a pin is in a `rig` folder."""
    left_out = {"generated", "regenerate.py", "__pycache__", *([] if with_rig else ["rig"])}
    paths = [ROOT / "platformio.ini", *sorted((ROOT / "firmware").rglob("[!.]*"))]
    return {
        path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
        for path in paths
        if path.is_file() and left_out.isdisjoint(path.relative_to(ROOT).parts)
    }
