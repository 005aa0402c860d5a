"""Every built-in MPC and two weaker pendulums by default settings, or only those named."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mpc2c.files import ASSET_ROOT

MODELS = ("swingup", "balance", "paper", "cartpole", "reactor", "quadrotor")
FIELDS = (
    '"inertia":',
    '"mgl":',
    '"wheel_inertia":',
    '"friction":',
    '"wheel_friction":',
    "STALL_TORQUE =",
)
WEAKER_RIGS = {
    "cubli": (4.81e-3, 0.478, 5.7e-4, 1.02e-3, 5e-5, 0.126),
    "block": (4.572e-3, 0.355, 2.495e-5, 0, 0, 0.049),
}


def write_model_file(name, directory):
    """A weaker rig is `swingup` with other constants."""
    if name not in WEAKER_RIGS:
        return name
    text = (ASSET_ROOT / "models/swingup.py").read_text()
    for field, value in zip(FIELDS, WEAKER_RIGS[name], strict=True):
        text = re.sub(rf"{field} [\d.e-]+", f"{field} {value}", text)
    (path := Path(directory, f"{name}.py")).write_text(text)
    return path


def main(names):
    print(
        "model      exit  seconds  instructions  cost ratio  failed/of  violation RMS error  sizes"
    )
    for name in names:
        with tempfile.TemporaryDirectory() as directory:
            command = [
                sys.executable,
                "-m",
                "mpc2c",
                "run",
                write_model_file(name, directory),
                "-o",
                f"{directory}/run",
            ]
            start_time = time.perf_counter()
            status = subprocess.run(command, capture_output=True).returncode
            seconds = time.perf_counter() - start_time
            summary = json.loads(Path(directory, "run/summary.json").read_text())
        metrics = summary["validate"]
        (chosen,) = (
            candidate for candidate in summary["train"]["candidates"] if candidate["chosen"]
        )
        print(
            f"{name:11}{status:4}{seconds:9.0f}{summary['hil']['instructions']:14}"
            f"{metrics['cost_ratio']:12.3f}{metrics['lost']:6}/{metrics['eligible']:<6}"
            f"{metrics['worst_excess']:9.3%}{metrics['rms_error']:11.3%}  {chosen['sizes']}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:] or (*MODELS, *WEAKER_RIGS))
