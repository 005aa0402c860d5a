"""The LX6 kernel: its results on the emulator, its cost, and its assembled layout."""

import re
import subprocess
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from mpc2c.codegen.backends.lx6.assembly import TAKEN_BRANCH_PENALTY
from mpc2c.codegen.compiled import CompiledPolicy
from mpc2c.codegen.cost import cost
from mpc2c.codegen.library import export
from mpc2c.errors import InputError
from mpc2c.integer.network import OUT_OF_DOMAIN, SATURATED
from mpc2c.integer.quantize import quantize
from mpc2c.signals import Signal
from mpc2c.target.tools import ASSEMBLER
from support import float_networks as networks
from support.targets import run_firmware


def assert_kernel_matches_specification(directory, quantized_network, point_count=60, points=None):
    """Assert exact outputs, flags and instruction counts on the emulator, and return the flags."""
    points = (
        networks.sample_integer_inputs(quantized_network, point_count) if points is None else points
    )
    with run_firmware(directory, quantized_network, "emulator") as session:
        replies = session.evaluate(points)
    outputs, flags = quantized_network.evaluate_q(points)
    assert (replies["outputs"] == outputs).all()
    assert (replies["flags"] == flags).all()
    assert (replies["elapsed"] == cost(quantized_network).instructions).all()
    return flags


@pytest.mark.parametrize("seed", range(18))
def test_kernel_matches_specification_for_random_network(tmp_path, seed):
    assert_kernel_matches_specification(tmp_path, networks.create_fuzz_integer_network(seed))


@pytest.mark.parametrize(
    ("sizes", "activation", "precision"),
    [
        ((1, 1, 1, 1), "relu", "proved"),
        ((4, 16, 16, 1), "relu", "proved"),
        ((3, 256, 255, 2), "relu", "proved"),
        ((300, 5, 300), "relu", "long"),
        ((2, 270, 7, 1), "tanh", "wide"),
        ((3, 30, 30, 30, 2), "leaky_relu", "wide, searched"),
        ((3, 200, 41, 41, 2), "relu", "some fine"),
        ((140, 9, 9, 1), "tanh", "all fine"),
    ],
)
def test_kernel_matches_specification_for_extreme_layer_sizes(
    tmp_path, sizes, activation, precision
):
    network = networks.create_random_network(sizes, activation, seed=2, limit=1, slope=0.03)
    assert_kernel_matches_specification(
        tmp_path, networks.quantize_with_precision(network, precision), point_count=20
    )


@pytest.mark.parametrize(
    ("activation", "precision"),
    [
        ("relu", "searched"),
        ("relu", "some fine"),
        ("leaky_relu", "long"),
        ("leaky_relu", "all fine"),
        ("relu", "wide, searched"),
    ],
)
def test_kernel_flags_saturated_neuron(tmp_path, activation, precision):
    network = networks.create_random_network((3, 9, 9, 9, 1), activation, slope=0.1)
    quantized_network = networks.force_saturation(
        networks.quantize_with_precision(network, precision)
    )
    assert set(assert_kernel_matches_specification(tmp_path, quantized_network) & SATURATED) == {
        0,
        SATURATED,
    }


@pytest.mark.parametrize(
    ("precision", "width", "gain"),
    [("proved", 3, 1), ("long", 24, 3000), ("some fine", 30, 1), ("wide, searched", 12, 30)],
)
def test_kernel_and_portable_c_match_specification_for_smooth_rectifiers(
    tmp_path, precision, width, gain
):
    """With empirical ranges, the last hidden layer is amplified so that some points saturate it."""

    def amplify_group(group):
        if group.is_q29:  # A further left shift could overflow.
            return replace(group, bias=group.bias + (31 << 24 + group.shift + group.result_shift))
        return replace(group, result_shift=group.result_shift - 2)

    network = networks.create_mixed_rectifier_network(width, gain)
    quantized_network = networks.quantize_with_precision(network, precision)
    if precision != "proved":
        quantized_network = networks.map_layer_groups(quantized_network, 4, amplify_group)
    points = networks.sample_integer_inputs(quantized_network, 40)
    flags = assert_kernel_matches_specification(tmp_path, quantized_network, points=points)
    assert set(flags & SATURATED) == ({0} if precision == "proved" else {0, SATURATED})
    compiled = CompiledPolicy(quantized_network).evaluate_q(points)
    assert all(map(np.array_equal, compiled, quantized_network.evaluate_q(points), strict=True))


@pytest.mark.parametrize("lower_limits", [[0] * 9, [0, 0, -3, 0, -1, -0.2, 0, 0.5]])
def test_kernel_flags_each_input_one_step_outside_domain(tmp_path, lower_limits):
    inputs = tuple(Signal(f"x{i}", "", low, 1) for i, low in enumerate(lower_limits))
    quantized_network = quantize(
        replace(networks.create_random_network((len(lower_limits), 5, 1)), inputs=inputs)
    )
    (low, high), unit_steps = quantized_network.domain_q, np.eye(len(lower_limits), dtype=int)
    points = np.vstack([low, high, low - unit_steps, high + unit_steps]).astype(np.int32)
    flags = assert_kernel_matches_specification(tmp_path, quantized_network, points=points)
    assert flags.tolist() == [0, 0] + [OUT_OF_DOMAIN] * 2 * len(lower_limits)


@pytest.mark.parametrize("bias_sign", [-1, 0, 1])
def test_kernel_flags_linear_neuron_at_both_limits(tmp_path, bias_sign):
    def shift_bias(group):
        if group.activation != "linear" or not bias_sign:
            return group
        return replace(group, bias=np.full_like(group.bias, bias_sign * 32767 << 15))

    quantized_network = networks.map_layer_groups(
        quantize(networks.STRESS_NETWORKS["deep, untrained"]()), -2, shift_bias
    )
    assert set(assert_kernel_matches_specification(tmp_path, quantized_network) & SATURATED) == {
        SATURATED * abs(bias_sign)
    }


@pytest.mark.parametrize(
    ("create_network", "max_instructions"),
    [
        (lambda: networks.create_pendulum_network((9,)), 108),
        (lambda: networks.create_pendulum_network((10,)), 118),
        (lambda: networks.create_pendulum_network((14,)), 158),
        (lambda: networks.create_random_network((4, 8, 4), limit=0.5), 136),
        (lambda: networks.create_random_network((3, 5, 4, 2), "tanh"), 160),
        (lambda: networks.create_random_network((2, 7, 1), "leaky_relu", slope=0.1), 110),
        (networks.create_linear_gain, 30),
    ],
)
def test_small_network_with_operands_in_registers_is_exact_and_cheap(
    tmp_path, create_network, max_instructions
):
    quantized_network = quantize(create_network(), tolerance=2e-3)
    assert_kernel_matches_specification(tmp_path, quantized_network)
    assert cost(quantized_network).instructions <= max_instructions


def test_4_16_16_1_network_meets_instruction_stall_and_memory_limits():
    kernel_cost = cost(quantize(networks.create_random_network((4, 16, 16, 1), limit=1)))
    assert kernel_cost.instructions < 550
    assert kernel_cost.estimated_cycles < 1.1 * kernel_cost.instructions
    assert kernel_cost.code_bytes + kernel_cost.data_bytes < 1600


def test_linear_gain_stalls_only_on_return():
    kernel_cost = cost(quantize(networks.create_random_network((3, 1))))
    assert kernel_cost.estimated_cycles - kernel_cost.instructions == TAKEN_BRANCH_PENALTY
    assert kernel_cost.instructions <= 25


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1),
        (3, 7, 5, 2),
        (12, 8, 1),
        (1, 256, 1),
        (4, 16, 64),
        (8, 64, 64, 64, 2),
        (32, 32, 4),
        (4, *[8] * 6, 1),
        (6, *[32] * 8, 2),
    ],
)
@pytest.mark.parametrize(
    "create_network", [networks.create_random_network, networks.create_untrained_network]
)
def test_relu_network_meets_instruction_budget(sizes, create_network):
    budget = 1.1 * sum(m * n for m, n in pairwise(sizes)) + 8 * sum(sizes[1:]) + 100
    assert cost(quantize(create_network(sizes))).instructions <= budget


@pytest.mark.parametrize(("sizes", "extra_instructions"), [((4, 16, 16, 1), 3), ((3, 2, 1), 0)])
def test_default_build_clears_memctl_only_before_a_hardware_loop(
    tmp_path, sizes, extra_instructions
):
    quantized_network = quantize(networks.create_random_network(sizes, limit=1))
    before_loop, loop, _ = export(quantized_network)["policy_lx6.S"].partition("    loop ")
    assert ("wsr     a4, memctl" in before_loop) == bool(loop) == bool(extra_instructions)

    points = networks.sample_integer_inputs(quantized_network, 20)
    edit = ("platformio.ini", "build_flags = -DMPC2C_MEMCTL_CLEARED\n", "")
    with run_firmware(tmp_path, quantized_network, "emulator", edits=[edit]) as session:
        replies = session.evaluate(points)
    outputs, flags = quantized_network.evaluate_q(points)
    assert (replies["outputs"] == outputs).all() and (replies["flags"] == flags).all()
    assert (replies["elapsed"] == cost(quantized_network).instructions + extra_instructions).all()


def test_kernel_over_iram_budget_is_rejected_before_its_last_layer():
    quantized_network = networks.quantize_with_precision(
        networks.create_random_network((3, *[16] * 60, 1), "tanh"), "wide"
    )
    with pytest.raises(InputError, match=r"exceeds 48 kB of IRAM at layer [1-5]\d of 61"):
        export(quantized_network)


@pytest.mark.parametrize("seed", range(20, 36))
def test_assembled_kernel_has_reported_size_and_valid_hardware_loops(tmp_path, seed):
    """The emulator accepts a misaligned loop, but the ESP32 may not."""
    quantized_network = networks.create_fuzz_integer_network(seed)
    source = export(quantized_network)["policy_lx6.S"].replace(".Lloop", "loop")
    body = re.sub(r"(?ms)^#if defined\(CONFIG.*?^#endif", "", source.split("#elif")[0])
    body = re.sub(r"(?m)^(\s+loop .*, )loop(\d+)$", r"\1loop\2\nbody\2:", body)
    command = [
        ASSEMBLER.find_path(),
        "-triple=xtensa",
        "-mcpu=esp32",
        "-filetype=obj",
        "-o",
        "kernel.o",
    ]
    subprocess.run(command, input=body + "\nend:\n", text=True, check=True, cwd=tmp_path)
    symbol_table = subprocess.check_output(
        ["xtensa-lx106-elf-nm", tmp_path / "kernel.o"], text=True
    )
    addresses = {
        name: int(address, 16)
        for address, name in re.findall(r"(?m)^(\w+) \w (\w+)$", symbol_table)
    }
    assert addresses["end"] == cost(quantized_network).code_bytes + 8 * ("memctl" in source)
    assert addresses["policy_eval_q"] % 4 == 0
    for label, start in addresses.items():
        if label.startswith("body"):
            assert start % 4 < 2 and addresses[label.replace("body", "loop")] - start <= 256
