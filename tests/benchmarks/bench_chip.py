"""The kernel's instruction count, estimated cycles and memory, compared with C implementations."""

import tempfile
import time
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

import emlearn
import numpy as np

from mpc2c.codegen.compiled import CompiledPolicy
from mpc2c.codegen.cost import cost
from mpc2c.codegen.library import export
from mpc2c.integer.quantize import quantize
from mpc2c.native import load_library
from mpc2c.network.dense import compute_output_ranges
from mpc2c.target.connect import connect
from mpc2c.target.project import generate_project
from support.float_networks import (
    STRESS_NETWORKS,
    create_random_network,
    create_untrained_network,
    sample_integer_inputs,
    sample_test_points,
)
from support.footprint import build_emulator_program, measure_footprint
from support.shipped import get_swingup

np.seterr(all="warn", under="ignore")  # the defaults, which importing emlearn changes

FLOAT_CYCLES_PER_PRODUCT = 1311 / 256  # Espressif's figure for dsps_dotprod_f32 in C at -O2.
SHAPES = [
    (4, 16, 16, 1),
    (3, 7, 5, 2),
    (12, 8, 1),
    (1, 256, 1),
    (32, 32, 4),
    (8, 64, 64, 64, 2),
    (6, *[32] * 8, 2),
    (4, 256, 256, 1),
    (64, 16, 1),
]

Q16_SOURCE_TEMPLATE = """
#include "policy.h"
#pragma GCC diagnostic ignored "-Wunused-function"
#include "eml_fixedpoint.h"
static void apply_dense_layer(const int32_t *row, const int32_t *in, int input_count,
                              int32_t *out, int output_count, int has_relu) {{
    for (int o = 0; o < output_count; o++, row += input_count + 1) {{
        int32_t sum = row[input_count];
        for (int i = 0; i < input_count; i++) sum += eml_q16_mul(row[i], in[i]);
        out[o] = has_relu && sum < 0 ? 0 : sum;
    }}
}}
int policy_intact(void) {{ return 1; }}
int policy_eval_q(const int32_t *v0, int32_t *out) {{
{body}
    return 0;
}}
"""


def run_on_emulator(quantized, library, points):
    with tempfile.TemporaryDirectory() as directory:
        program = build_emulator_program(Path(directory), generate_project(library, quantized))
        with connect("emulator", Path(directory), quantized) as session:
            replies = session.evaluate(points)
        return replies["outputs"], replies["elapsed"].max(), measure_footprint(program, "policy")


def measure_verified_library(quantized, library):
    points = sample_integer_inputs(quantized, 50)
    outputs, instructions, memory = run_on_emulator(quantized, library, points)
    assert (outputs == quantized.evaluate_q(points)[0]).all()
    return instructions, memory


def is_emlearn_layer_implemented():
    """Whether emlearn's fixed-point layer writes a result."""
    source = """
        #include <eml_net_fixedpoint.h>
        int probe(void) {
            const int32_t in = 1 << 16, weight = 1 << 23, bias = 1 << 23;
            int32_t out = 0;
            eml_net_forward_q16(&in, 1, &weight, &bias, EmlNetActivationRelu, &out, 1);
            return out;
        }"""
    return load_library({"probe.c": source}, (f"-I{emlearn.includedir}",)).probe() != 0


def create_q16_library(network, quantized):
    """Return a library with the loop of emlearn's float network and its Q16.16 multiply."""
    lines = []
    for i, layer in enumerate(network.layers):
        table = np.rint(np.column_stack([layer.weight, layer.bias]) * 2**16).astype(int)
        (neuron_count, input_count), has_relu = layer.weight.shape, layer.activation == "relu"
        lines.append(f"static const int32_t w{i}[] = {{{', '.join(map(str, table.ravel()))}}};")
        lines += [f"int32_t v{i + 1}[{neuron_count}];"] * has_relu
        target = f"v{i + 1}" if has_relu else "out"
        arguments = f"w{i}, v{i}, {input_count}, {target}, {neuron_count}, {has_relu:d}"
        lines.append(f"apply_dense_layer({arguments});")
    return {
        "policy.h": export(quantized)["policy.h"],
        "eml_fixedpoint.h": Path(emlearn.includedir, "eml_fixedpoint.h").read_text(),
        "policy.c": Q16_SOURCE_TEMPLATE.format(body="\n".join(lines)),
    }


def benchmark_alternatives():
    network = create_random_network(SHAPES[0], limit=2)
    quantized, points = quantize(network), sample_test_points(network, 200)
    expected, kernel_cost, library = network(points), cost(quantized), export(quantized)

    def print_row(label, instructions, flash, ram, outputs):
        error = abs(outputs.clip(-2, 2) - expected).max() / np.ptp(expected)
        print(
            f"  {label:28}{instructions:6,} instructions "
            f"({instructions / kernel_cost.instructions:.1f}x), "
            f"{flash:,} B of flash, {ram:,} B of static RAM, maximum error {error:.3%}"
        )

    print("4-16-16-1 ReLU on the emulated LX6:")
    size = kernel_cost.code_bytes + kernel_cost.data_bytes
    print_row(
        "kernel", measure_verified_library(quantized, library)[0], size, size, quantized(points)
    )
    portable = {path: library[path] for path in ("policy.h", "policy.c")}
    instructions, (flash, _) = measure_verified_library(quantized, portable)
    print_row("portable C, -O2", instructions, flash, kernel_cost.data_bytes, quantized(points))
    outputs, instructions, memory = run_on_emulator(
        quantized, create_q16_library(network, quantized), points * 2**16
    )
    print_row("a loop on emlearn's Q16.16", instructions, *memory, outputs / 2**16)
    status = (
        "is implemented: add it to this benchmark"
        if is_emlearn_layer_implemented()
        else "is not implemented"
    )
    print(f"  emlearn {version('emlearn')}'s own fixed-point layer {status}")
    float_cycles = FLOAT_CYCLES_PER_PRODUCT * sum(layer.weight.size for layer in network.layers)
    print(
        f"  estimated cycles: kernel {kernel_cost.estimated_cycles}; float C, products only, at "
        f"Espressif's rate, {float_cycles:,.0f} "
        f"({float_cycles / kernel_cost.estimated_cycles:.1f}x)"
    )


def print_cost(label, quantized):
    kernel_cost = cost(quantized)
    assert measure_verified_library(quantized, export(quantized))[0] == kernel_cost.instructions
    print(
        f"  {label:28}{kernel_cost.instructions:7,} instructions, estimated stalls "
        f"{kernel_cost.estimated_cycles / kernel_cost.instructions - 1:5.1%}, "
        f"{kernel_cost.code_bytes:6,} B of code, {kernel_cost.data_bytes:7,} B of data",
        end="",
    )
    return kernel_cost


def compute_budget(sizes):
    return 1.1 * sum(m * n for m, n in pairwise(sizes)) + 8 * sum(sizes[1:]) + 100


def compute_max_error(network, quantized):
    points = sample_test_points(network)
    expected = network(points)
    return (abs(quantized(points) - expected) / compute_output_ranges(expected)).max()


def benchmark_shapes():
    print("ReLU networks, with a budget of 1.1 per product, plus 8 per neuron, plus 100:")
    cases = [(sizes, (-1, 1)) for sizes in SHAPES]
    for sizes, domain in cases + [(SHAPES[-1], limits) for limits in ((0, 1), (-3, 5), (3, 5))]:
        label = f"{'-'.join(map(str, sizes))} on {domain[0]}:{domain[1]}"
        kernel_cost = print_cost(label, quantize(create_random_network(sizes, domain=domain)))
        print(f", {kernel_cost.instructions / compute_budget(sizes):.0%} of budget")


def benchmark_untrained_networks(network_count=100):
    rng, budget_fractions, errors = np.random.default_rng(0), [], []
    for seed in range(network_count):
        hidden = rng.choice([8, 12, 16, 24, 32, 48, 64], rng.integers(1, 11)).tolist()
        sizes = (rng.integers(1, 17), *hidden, rng.integers(1, 5))
        network = create_untrained_network(sizes, seed=seed)
        quantized = quantize(network)
        budget_fractions.append(cost(quantized).instructions / compute_budget(sizes))
        errors.append(compute_max_error(network, quantized))
    print(
        f"Of {network_count} untrained ReLU networks, "
        f"{sum(np.greater(budget_fractions, 1))} are over the budget; "
        f"the highest is {max(budget_fractions):.0%} of it; maximum error {max(errors):.3%}"
    )


def benchmark_precisions():
    print("A high-gain controller, by quantization tolerance:")
    network = STRESS_NETWORKS["high gain"]()
    for tolerance in (2e-3, 1e-3, 5e-4, 2e-4, 5e-5):
        print_cost(f"{tolerance:.3%}", quantize(network, tolerance=tolerance))
        print()


def benchmark_controllers():
    print("The shipped swing-up, and stress-test networks with their maximum error:")
    quantized = get_swingup().quantized_network
    print_cost("swingup " + "-".join(map(str, quantized.sizes)), quantized)
    print()
    for name, create_network in STRESS_NETWORKS.items():
        network = create_network()
        print_cost(name, quantized := quantize(network))
        print(f", {compute_max_error(network, quantized):.4%}")


def benchmark_host():
    network = STRESS_NETWORKS["pendulum"]()
    quantization_start = time.process_time()
    quantized = quantize(network)
    quantization_end = time.process_time()
    policy, points = CompiledPolicy(quantized), sample_test_points(network, 1_000_000)
    evaluation_start = time.process_time()
    policy(points)
    print(
        f"Host CPU time, 4-16-16-1: {quantization_end - quantization_start:.2f} s to quantize, "
        f"{(time.process_time() - evaluation_start) * 1e9 / len(points):.0f} ns per row in C"
    )


if __name__ == "__main__":
    benchmark_alternatives()
    benchmark_shapes()
    benchmark_untrained_networks()
    benchmark_precisions()
    benchmark_controllers()
    benchmark_host()
