"""The exported library and `CompiledPolicy`, built with the host's C compiler."""

import ctypes
import pickle
import re
import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from platformio.package.manifest.parser import ManifestParserFactory
from platformio.package.manifest.schema import ManifestSchema

from mpc2c.codegen.backends import BACKENDS
from mpc2c.codegen.compiled import CompiledPolicy
from mpc2c.codegen.cost import cost
from mpc2c.codegen.library import export
from mpc2c.errors import InputError
from mpc2c.files import ASSET_ROOT, write_atomically
from mpc2c.integer.quantize import quantize
from mpc2c.target.build import compile_project
from support import float_networks as networks

STRICT_FLAGS = "-Wall -Wextra -Wshadow -Wpedantic -Werror"


def write_library(directory, quantized_network, name="policy"):
    for path, text in export(quantized_network, name).items():
        write_atomically(directory / path, text)
    return directory


def run_shell(command, directory, stdin=None):
    result = subprocess.run(command, shell=True, cwd=directory, capture_output=True, input=stdin)
    assert result.returncode == 0 and not result.stderr, result.stderr.decode()
    return result.stdout


def sample_float_inputs(network, point_count):
    """Return float32 points in the domain, with some entries replaced by random bit patterns."""
    rng = np.random.default_rng(0)
    points = networks.sample_test_points(network, point_count).astype(np.float32)
    noise = rng.integers(2**32, size=points.shape, dtype=np.uint32).view(np.float32)
    points = np.where(rng.random(points.shape) < 0.5 / points.shape[1], noise, points)
    points[:4, 0] = [np.inf, -np.inf, np.nan, -0.0]
    return points


FILTER_SOURCE = """
#include <stdio.h>
#include "policy.h"
int main(void) {
    struct { float x[POLICY_INPUTS]; int32_t q[POLICY_INPUTS]; } in;
    struct { float x[POLICY_OUTPUTS]; int32_t flags, q[POLICY_OUTPUTS], flags_q; } out;
    while (fread(&in, sizeof in, 1, stdin)) {
        out.flags = policy_eval(in.x, out.x);
        out.flags_q = policy_eval_q(in.q, out.q);
        fwrite(&out, sizeof out, 1, stdout);
    }
    return !policy_intact();
}
"""


@pytest.mark.parametrize("seed", range(24))
def test_portable_c_matches_specification_under_sanitizers(tmp_path, seed):
    quantized_network = networks.create_fuzz_integer_network(seed)
    (write_library(tmp_path, quantized_network) / "main.c").write_text(FILTER_SOURCE)
    sanitizer_flags = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    run_shell(f"cc -std=c99 {STRICT_FLAGS} {sanitizer_flags} *.c -o filter", tmp_path)
    points = sample_float_inputs(networks.create_fuzz_network(seed), 1000)
    points_q = networks.sample_integer_inputs(quantized_network, 1000)
    stdout = run_shell("./filter", tmp_path, np.hstack([points.view(np.int32), points_q]).tobytes())
    records = np.frombuffer(stdout, np.int32).reshape(1000, -1)
    actual_outputs, actual_integers = np.hsplit(records, [len(quantized_network.outputs)])
    outputs, flags = quantized_network.evaluate(points)
    assert (actual_outputs.view(np.float32) == outputs).all()
    assert (
        actual_integers == np.column_stack([flags, *quantized_network.evaluate_q(points_q)])
    ).all()


@pytest.mark.parametrize(
    "name", ["pendulum", "tracker", "deep", "deep, untrained", "cancelling", "huge offset"]
)
def test_compiled_policy_matches_specification(name):
    network = networks.STRESS_NETWORKS[name]()
    quantized_network = quantize(network)
    compiled = pickle.loads(pickle.dumps(CompiledPolicy(quantized_network)))
    for method, points in (
        ("evaluate", sample_float_inputs(network, 2000).reshape(2, 1000, -1)[:, ::2]),
        ("evaluate_q", networks.sample_integer_inputs(quantized_network, 2000)),
    ):
        actual = getattr(compiled, method)(points)
        expected = getattr(quantized_network, method)(points)
        assert np.array_equal(actual[0], expected[0]) and np.array_equal(actual[1], expected[1])
    with pytest.raises(InputError, match="rows of"):
        compiled(np.zeros((3, 99)))


@pytest.mark.parametrize("compiler_flags", ["", "-O3 -ffast-math"])
def test_library_links_without_libc_and_handles_equilibrium_and_nan(tmp_path, compiler_flags):
    network = networks.create_pendulum_network()
    write_library(tmp_path, quantize(network))
    run_shell(
        f"cc -c -fPIC {compiler_flags} *.c && cc -shared -nostdlib *.o -o policy.so", tmp_path
    )
    library, out = ctypes.CDLL(str(tmp_path / "policy.so")), (ctypes.c_float * 1)()
    for point, expected_flags in ((network.equilibrium.input, 0), ([1, np.nan, 0], 1)):
        assert library.policy_eval((ctypes.c_float * 3)(*point), out) == expected_flags
        assert out[0] == np.float32(network.equilibrium.output[0])


def test_two_libraries_link_into_one_cpp_program(tmp_path):
    first, second = (
        quantize(networks.create_pendulum_network()),
        quantize(networks.create_pendulum_network(seed=1)),
    )
    write_library(tmp_path, first, "left")
    write_library(tmp_path, second, "right")
    (tmp_path / "main.cpp").write_text("""
        #include <cstdio>
        #include "left.h"
        #include "right.h"
        int main() {
            int32_t in[LEFT_INPUTS] = {5, 6, 7}, a, b;
            left_eval_q(in, &a), right_eval_q(in, &b);
            std::printf("%d %d %d", a, b, left_intact() && right_intact());
        }""")
    build = f"cc -c left.c *.S && c++ -std=c++11 {STRICT_FLAGS} main.cpp *.o -x c++ right.c -o both"
    expected = [
        quantized_network.evaluate_q([5, 6, 7])[0][0] for quantized_network in (first, second)
    ]
    assert list(map(int, run_shell(f"{build} && ./both", tmp_path).split())) == [*expected, 1]


def test_arduino_example_prints_equilibrium_output(tmp_path):
    network = networks.create_pendulum_network()
    write_library(tmp_path, quantize(network), "swing")
    (tmp_path / "main.cpp").write_text("""
        #include <cstdio>
        struct { void begin(long) {} void println(float x, int n) { printf("%.*f", n, x); } }
            Serial;
        void delay(int) {}
        #include "examples/evaluate/evaluate.ino"
        int main() { setup(), loop(); }""")
    stdout = run_shell("cc -c swing.c && c++ -I. main.cpp swing.o && ./a.out", tmp_path)
    assert float(stdout) == pytest.approx(network.equilibrium.output[0], abs=1e-6)


def test_library_builds_with_platformio_and_has_valid_manifests(tmp_path):
    directory = write_library(
        tmp_path / "lib/swing", quantize(networks.create_linear_gain()), "swing"
    )
    shutil.copytree(ASSET_ROOT / "firmware/platform", tmp_path / "firmware/platform")
    (tmp_path / "platformio.ini").write_text("[env:native]\nplatform = symlink://firmware/platform")
    main = "#include <swing.h>\nint main(void) { return !swing_intact(); }"
    write_atomically(tmp_path / "src/main.c", main)
    subprocess.run([compile_project(tmp_path, "native").program], check=True)
    for manifest in ("library.json", "library.properties"):
        fields = ManifestParserFactory.new_from_file(str(directory / manifest)).as_dict()
        assert ManifestSchema().load_manifest(fields)["name"] == "swing"
    listed_sources = re.findall(r'"(\w+\.[cS])"', (directory / "CMakeLists.txt").read_text())
    assert sorted(listed_sources) == sorted(path.name for path in directory.glob("*.[cS]"))


def test_added_backend_is_used_by_export_and_cost(monkeypatch):
    def build_kernel(network, name):
        return SimpleNamespace(
            code_bytes=30,
            stack_bytes=16,
            count_instructions_and_cycles=lambda: (10, 12),
            render_sources=lambda: {f"{name}_other.S": "/* Another core. */"},
        )

    monkeypatch.setitem(BACKENDS, "other", build_kernel)
    quantized_network = quantize(networks.create_linear_gain())
    files = export(quantized_network, "left")
    assert files["left_other.S"] == "/* Another core. */"
    assert '"left.c" "left_lx6.S" "left_other.S"' in files["CMakeLists.txt"]
    assert '["+<left.c>", "+<left_lx6.S>", "+<left_other.S>"]' in files["library.json"]
    expected = replace(
        cost(quantized_network), instructions=10, estimated_cycles=12, code_bytes=30, stack_bytes=16
    )
    assert cost(quantized_network, backend="other") == expected


@pytest.mark.parametrize("array", ["policy_weights[]", "policy_sin[]"])
def test_checksum_detects_corrupt_array_element(tmp_path, array):
    source = write_library(tmp_path, quantize(networks.create_pendulum_network())) / "policy.c"
    before, after = source.read_text().split(f"{array} = {{")
    source.write_text(f"{before}{array} = {{ 1 ^ {after}")
    run_shell("cc -shared -fPIC *.c -o policy.so", tmp_path)
    assert ctypes.CDLL(str(tmp_path / "policy.so")).policy_intact() == 0


@pytest.mark.parametrize(
    ("width", "defines", "expected_in_dram", "expected_iram_safe"),
    [
        (8, "-DCONFIG_IDF_TARGET_ESP32", True, 1),
        (8, "-DCONFIG_IDF_TARGET_ESP32 -DPOLICY_PORTABLE", True, 0),
        (8, "-DPOLICY_LX6", False, 0),
        (8, "", False, 0),
        (200, "-DCONFIG_IDF_TARGET_ESP32", False, 0),  # About 80 kB of weights.
    ],
)
def test_iram_safe_macro_requires_kernel_and_data_in_ram(
    tmp_path, width, defines, expected_in_dram, expected_iram_safe
):
    write_library(tmp_path, quantize(networks.create_random_network((3, width, width, 1))))
    source = b'#include "policy.c"\nPOLICY_IRAM_SAFE'
    preprocessed = run_shell(f"cc -E -P {defines} -", tmp_path, source)
    assert (b'section(".dram1.policy")' in preprocessed) == expected_in_dram
    assert int(preprocessed.split()[-1]) == expected_iram_safe


def test_signal_names_and_units_are_escaped_in_comments(tmp_path):
    network = networks.create_pendulum_network()
    texts = ["*/ oops /*", "θ\n#error \\", "??/ apply_leaky_relu( dot_product_q29( */*/"]
    inputs = [
        replace(s, name=text, unit=text) for s, text in zip(network.inputs, texts, strict=True)
    ]
    write_library(tmp_path, quantize(replace(network, inputs=tuple(inputs))))
    run_shell(f"cc -std=c99 {STRICT_FLAGS} -c policy.c policy_lx6.S", tmp_path)
    assert "θ" in (tmp_path / "policy.h").read_text()


@pytest.mark.parametrize("name", ["", "2fast", "a-b", "../x", "a b", "é", "x\n"])
def test_export_rejects_name_that_is_not_an_identifier(name):
    with pytest.raises(InputError, match="identifier"):
        export(quantize(networks.create_linear_gain()), name)
