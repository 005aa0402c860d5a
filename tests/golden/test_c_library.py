"""The exported library's public interface, and the LX6 kernel's cost, for the stored networks."""

import re
import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest

from mpc2c.codegen.cost import cost
from mpc2c.codegen.library import export
from mpc2c.files import write_atomically
from mpc2c.integer.network import IntegerNetwork

COST_KEYS = ("instructions", "estimated_cycles", "code_bytes", "data_bytes", "stack_bytes")
EXPECTED_COSTS = {
    "mixed": (260, 287, 824, 4324, 48),
    "q15": (233, 264, 779, 2852, 16),
    "q15_empirical": (141, 158, 435, 172, 16),
    "q21": (449, 471, 1431, 12588, 64),
    "q29": (624, 684, 1964, 12740, 64),
}


def load_network(name):
    path = Path(__file__).with_name("networks") / f"{name}.json"
    return IntegerNetwork.from_json(path.read_text())


def run_in_library(directory, network_name, command):
    """Export a network with the prefix `left`, and return the output of a shell command."""
    for path, text in export(load_network(network_name), name="left").items():
        write_atomically(directory / path, text)
    return subprocess.check_output(command, shell=True, cwd=directory, text=True)


@pytest.mark.parametrize("name", EXPECTED_COSTS)
def test_kernel_cost_is_unchanged(name):
    """The field names of `Cost` are keys of `summary.json`."""
    expected = dict(zip(COST_KEYS, EXPECTED_COSTS[name], strict=True))
    assert asdict(cost(load_network(name))) == expected


def test_file_names_are_unchanged():
    assert set(export(load_network("q15"), name="left")) == {
        "left.h",
        "left.c",
        "left_lx6.S",
        "library.json",
        "library.properties",
        "CMakeLists.txt",
        "examples/evaluate/evaluate.ino",
    }


@pytest.mark.parametrize(
    ("name", "defines", "expected_suffixes"),
    [
        ("q15", "", "eval eval_q intact weights sin tanh"),
        ("q29", "", "eval eval_q intact weights wide_sin wide_tanh"),
        ("q15_empirical", "-DLEFT_INTEGER_ONLY", "eval_q intact weights"),
        ("q15_empirical", "-DLEFT_LX6", "eval intact weights"),
        ("q15_empirical", "-DLEFT_LX6 -DLEFT_PORTABLE", "eval eval_q intact weights"),
    ],
)
def test_global_symbols_are_unchanged(tmp_path, name, defines, expected_suffixes):
    output = run_in_library(tmp_path, name, f"cc -c {defines} left.c && nm -gP left.o")
    defined_symbols = set(re.findall(r"(?m)^_?(\w+) [^U]", output))
    assert defined_symbols == {f"left_{suffix}" for suffix in expected_suffixes.split()}


def test_kernel_defines_only_eval_q(tmp_path):
    assembly = run_in_library(tmp_path, "q15", "cc -E -P -DLEFT_LX6 left_lx6.S")
    assert re.findall(r"\.global (\w+)", assembly) == ["left_eval_q"]


def test_header_macros_are_unchanged(tmp_path):
    output = run_in_library(tmp_path, "q15", "cc -E -dM left.h")
    assert dict(re.findall(r"(?m)^#define LEFT_(\w+) ?(.*)$", output)) == {
        "ID": "0x113ccc48u",
        "INPUTS": "4",
        "INPUT_STEPS": "{1.4629180792671596e-09, 5.960464477539063e-08, "
        "2.3406689268274554e-08, 5.960464477539063e-08}",
        "IRAM_SAFE": "0",
        "MPC2C_H": "",
        "NOT_FINITE": "1",
        "OUTPUTS": "2",
        "OUTPUT_STEPS": "{2.0384564215304125e-09, 3.399454105159983e-09}",
        "OUT_OF_DOMAIN": "2",
        "SATURATED": "4",
    }
