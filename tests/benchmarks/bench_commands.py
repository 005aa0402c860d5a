"""How long a user waits for each command. Names on the command line replace the usual models."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GOALS = {"--help": 0.3, "rerun": 2, "run balance": 15, "run swingup": 120}  # seconds


def timed(*words):
    """Wall and CPU seconds of a whole command, workers and tools included."""
    began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-m", "mpc2c", *words], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def show(name, wall, cpu, goal=None):
    against = f"   {wall / goal:.2f} of the {goal:g} s aimed at" if goal else ""
    print(f"{name:<24}{wall:8.2f} s wall {cpu:8.2f} s CPU{against}", flush=True)


def main(models):
    show("--help", *min(timed("--help") for _ in range(5)), GOALS["--help"])
    for model in models:
        with tempfile.TemporaryDirectory() as output_directory:
            show(
                f"run {model}",
                *timed("run", model, "-o", output_directory),
                GOALS.get(f"run {model}"),
            )
            stages = json.loads(Path(output_directory, "mpc2c-run.json").read_text())["state"][
                "stages"
            ]
            print(
                "   ", ", ".join(f"{name} {stage['seconds']:.1f}" for name, stage in stages.items())
            )
            reruns = (timed("run", model, "-o", output_directory) for _ in range(3))
            show(f"rerun {model}", *min(reruns), GOALS["rerun"])


if __name__ == "__main__":
    main(sys.argv[1:] or ["p2", "balance", "swingup"])
