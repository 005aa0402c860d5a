"""Trained controllers compared with CasADi's generated SQP solver, on the emulated LX6.

The solver uses double precision, which the ESP32 implements in software. Each such operation is
counted as one instruction, so the solver's count and the ratio are lower bounds.
"""

import re
import subprocess
import tempfile
from pathlib import Path

import casadi as ca
import numpy as np

from mpc2c.codegen.cost import cost
from mpc2c.codegen.library import export
from mpc2c.loop.rollout import get_region_center, sample_region, simulate
from mpc2c.pipeline.api import run
from mpc2c.problem.load import load_model
from mpc2c.solve import get_solver
from mpc2c.target.connect import get_launch_command
from mpc2c.target.project import generate_project
from support.footprint import build_emulator_program, measure_footprint

STEP_COUNTS, CASE_COUNT = {"paper": 240, "balance": 40}, 12
TICKS_PER_INSTRUCTION, INSTRUMENTATION_INSTRUCTIONS = 40.96, 3
QUIET_QP_OPTIONS = {"print_header": False, "print_iter": False, "print_info": False}


def create_sqp_solver(nlp):
    """Return SQP with `qrqp`, as a function (inputs, previous solution) -> (outputs, solution)."""
    scaled, p = ca.SX.sym("x", len(nlp.variables)), ca.SX.sym("p", len(nlp.inputs))
    f, h, g, _ = nlp.function(scaled * nlp.scale, p)
    constraints = ca.vertcat(h, g)
    lower = ca.vertcat(ca.SX.zeros(h.numel()), -ca.inf * ca.SX.ones(g.numel()))
    upper = ca.SX.zeros(constraints.numel())
    general_indices, low, high, *_ = ca.detect_simple_bounds(scaled, p, constraints, lower, upper)
    options = {"qpsol": "qrqp", "qpsol_options": QUIET_QP_OPTIONS, "tol_pr": 1e-4, "tol_du": 1e-4}
    options |= dict.fromkeys(
        ("print_header", "print_iteration", "print_status", "print_time"), False
    )
    problem = {"x": scaled, "p": p, "f": f, "g": constraints[general_indices]}
    solver = ca.nlpsol("sqp", "sqpmethod", problem, options)

    sizes = [p.numel(), scaled.numel(), scaled.numel(), len(general_indices)]
    arguments = ca.MX.sym("arguments", sum(sizes))
    point, x0, lam_x0, lam_g0 = ca.vertsplit(arguments, [0, *np.cumsum(sizes).tolist()])
    lbx, ubx = ca.Function("limits", [p], [low, high])(point)
    limits = {"lbx": lbx, "ubx": ubx, "lbg": ca.evalf(lower[general_indices]), "ubg": 0}
    solution = solver(p=point, x0=x0, lam_x0=lam_x0, lam_g0=lam_g0, **limits)
    outputs = nlp.function(solution["x"] * nlp.scale, point)[3]
    return ca.Function(
        "solve",
        [arguments],
        [outputs, ca.vertcat(solution["x"], solution["lam_x"], solution["lam_g"])],
    )


def collect_warm_started_cases(mpc, solve, step_count):
    """Return solver arguments from one rollout, each warm-started from the previous solution."""
    initial_state = (get_region_center(mpc) + sample_region(mpc, 1, np.random.default_rng(0))) / 2
    cases, warm_start = [], np.zeros(solve.numel_out(1))
    scale = mpc.nlp.scale
    warm_start[: len(scale)] = get_solver(mpc).solve(initial_state).variables[0] / scale

    def compute_control(points):
        cases.append(np.r_[points[0], warm_start])
        outputs, warm_start[:] = (result.full().ravel() for result in solve(cases[-1]))
        return outputs[None]

    simulate(mpc, compute_control, initial_state, step_count)
    return np.array(cases)[np.linspace(1, step_count - 1, CASE_COUNT).astype(int)]


def generate_solver_files(solve, cases):
    generator = ca.CodeGenerator("solver", {"with_header": True, "casadi_int": "int"})
    generator.add(solve)
    with tempfile.TemporaryDirectory() as directory:
        generator.generate(f"{directory}/")
        files = {path.name: path.read_text() for path in Path(directory).iterdir()}
    files |= {
        path.name: path.read_text() for path in Path(__file__).with_name("online_solver").iterdir()
    }
    rows = ",\n".join("{" + ", ".join(map(float.hex, case.tolist())) + "}" for case in cases)
    files["cases.h"] = (
        f"#define OUTPUTS {solve.numel_out(0)}\n"
        f"static const double cases[][{cases.shape[1]}] = {{{rows}}};\n"
    )
    files["solver.c"] = re.sub(r"<(math|stdio)\.h>", '"libc.h"', files["solver.c"])
    return {f"firmware/ports/emulator/{name}": text for name, text in files.items()}


def benchmark_model(name, directory):
    mpc = load_model(name).problem
    quantized = run(name, directory / "run", until="quantize").controller
    solve = create_sqp_solver(mpc.nlp)
    cases = collect_warm_started_cases(mpc, solve, STEP_COUNTS[name])
    files = generate_project(export(quantized), quantized) | generate_solver_files(solve, cases)
    files["platformio.ini"] = files["platformio.ini"].replace("-Werror", "-w")
    program = build_emulator_program(directory / "solver", files)
    stdout = subprocess.run(
        get_launch_command("emulator", program), capture_output=True, timeout=900
    ).stdout
    records = np.frombuffer(stdout, [("outputs", "<f8", (len(mpc.outputs),)), ("counts", "<i8", 2)])
    expected = np.array([solve(case)[0].full().ravel() for case in cases])
    np.testing.assert_allclose(records["outputs"], expected, atol=1e-6)

    ticks, operations = records["counts"].T
    instructions = ticks / TICKS_PER_INSTRUCTION - INSTRUMENTATION_INSTRUCTIONS * operations
    flash, ram = measure_footprint(program, "solver")
    ram += 8 * solve.sz_w() + 4 * solve.sz_iw()
    kernel_cost = cost(quantized)
    ratio = np.median(instructions) / kernel_cost.instructions
    print(f"{name}: {len(mpc.nlp.variables)} variables, {CASE_COUNT} warm-started steps")
    print(
        f"  solver   at least {np.median(instructions):,.0f} instructions (median; maximum "
        f"{instructions.max():,.0f}), of which {np.median(operations):,.0f} double operations; "
        f"{flash:,} B of flash, {ram:,} B of RAM"
    )
    print(
        f"  network  {'-'.join(map(str, quantized.sizes))}: "
        f"{kernel_cost.instructions:,} instructions, "
        f"{kernel_cost.code_bytes + kernel_cost.data_bytes:,} B of flash and of RAM, "
        f"{kernel_cost.stack_bytes} B of stack"
    )
    print(f"  at least {ratio:,.0f} times fewer instructions")


if __name__ == "__main__":
    for model in STEP_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            benchmark_model(model, Path(directory))
