"""Command-line handling and timing for the example scripts."""

import argparse
import sys
import time

import numpy as np

import mpc2c


def run_from_command_line(model, description, until="export"):
    """Run a built-in model's pipeline up to the stage `until`, reusing cached stages."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("-o", "--output", help="the run directory")
    parser.add_argument("--recipe", choices=["default", "paper"], default="default")
    parser.add_argument("--target", choices=["native", "emulator"])
    options = parser.parse_args()
    output_directory = options.output or f"runs/{model}" + "-baseline" * (options.recipe == "paper")
    print(f"Running {model} up to the {until} stage in {output_directory}", file=sys.stderr)
    settings = {"recipe": options.recipe, "target": options.target}
    # The paper's recipe is a baseline, so report its results even if it fails validation.
    force = options.recipe == "paper"
    result = mpc2c.run(model, output_directory, until=until, force=force, **settings)
    if not (result.passed or force):
        sys.exit("\n".join(result.reasons))
    return result


def print_call_times(solvers, points):
    """Call each solver from Python with one point at a time, as a control loop would."""
    print(f"\nCPU microseconds per call from Python, over {len(points):,} calls")
    print(f"{'':10}{'min':>10}{'mean':>10}{'max':>10}{'deviation':>10}")
    for name, solve in solvers.items():
        solve(points[:1])
        times = []
        for point in points:
            start = time.process_time()
            solve(point[None])
            times.append(1e6 * (time.process_time() - start))
        statistics = (np.min(times), np.mean(times), np.max(times), np.std(times))
        print(f"{name:10}" + "".join(f"{value:10.1f}" for value in statistics))
