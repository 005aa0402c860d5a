"""The HIL tests pass on a correct target and fail on a faulty one."""

import json
from dataclasses import replace

import numpy as np
import pytest

from mpc2c.codegen.library import export
from mpc2c.hil.closed_loop import run_closed_loop, run_with_encoder_feedback
from mpc2c.hil.timing import measure_timing
from mpc2c.hil.verify import generate_test_vectors, verify
from mpc2c.integer.quantize import quantize
from mpc2c.link.session import Session
from mpc2c.loop.criteria import estimate_convergence_criteria
from mpc2c.problem.load import load_model
from mpc2c.rig.simulation import choose_initial_point
from mpc2c.target.connect import connect
from support.float_networks import create_linear_gain
from support.rigs import compile_stage, get_stage
from support.targets import compile_native, open_target_port, run_firmware, write_project

AFTER_EVALUATION = "    evaluation->elapsed = get_time_ns() - start;"


@pytest.mark.parametrize("target", ["native", "emulator"])
def test_correct_target_passes(tmp_path_factory, target):
    quantized_network, mpc, rig = get_stage()
    with connect(target, compile_stage(tmp_path_factory, target), quantized_network) as session:
        results = [verify(session, quantized_network), measure_timing(session, quantized_network)]
        results.append(
            run_closed_loop(session, estimate_convergence_criteria(mpc), quantized_network, rig)
        )
    assert [result.reasons for result in results] == [[], [], []]
    metrics = json.loads(json.dumps({k: v for r in results for k, v in r.metrics.items()}))
    assert (metrics["target"], metrics["vectors"], metrics["mismatches"]) == (target, 10_000, 0)
    assert metrics["closed_loop"]["settled"] == 4 and metrics["rig"]["held"]
    assert ("instructions" in metrics) == (target == "emulator")


def open_faulty_target(directory, statement):
    edit = ("firmware/ports/native/main.c", AFTER_EVALUATION, AFTER_EVALUATION + statement)
    return open_target_port(
        "native",
        compile_native(write_project(directory, get_stage().quantized_network, edits=[edit])),
    )


def test_target_that_returns_zeros_fails_every_test(tmp_path):
    quantized_network, mpc, _ = get_stage()
    with open_faulty_target(
        tmp_path, "evaluation->outputs[0] = evaluation->outputs[1] = 0;"
    ) as serial_port:
        session = Session(serial_port)
        assert verify(session, quantized_network).metrics["mismatches"] > 9_900
        assert not measure_timing(session, quantized_network).passed
        assert (
            "did not settle"
            in run_closed_loop(
                session, estimate_convergence_criteria(mpc), quantized_network
            ).reasons[-1]
        )


@pytest.mark.parametrize("word", ["outputs[1]", "flags"])
def test_single_wrong_bit_fails_verification(tmp_path, word):
    with open_faulty_target(
        tmp_path, f"static int n; evaluation->{word} ^= ++n == 7777;"
    ) as serial_port:
        result = verify(Session(serial_port), get_stage().quantized_network)
    assert result.metrics["mismatches"] == 1 and not result.passed


def test_reversed_motor_fails_with_encoder_feedback(tmp_path):
    quantized_network, mpc, rig = get_stage()
    edit = ("firmware/rig/motor.c", "motor->reverse ? -sign : sign", "sign")
    program = compile_native(
        write_project(tmp_path, quantized_network, **get_stage().project_options, edits=[edit])
    )
    with open_target_port("native", program) as serial_port:
        (reason,) = run_closed_loop(
            Session(serial_port), estimate_convergence_criteria(mpc), quantized_network, rig
        ).reasons
    assert "from raw counts" in reason


def test_limit_cycle_from_coarse_encoder_passes(tmp_path):
    quantized_network, mpc, rig = get_stage()
    rig = replace(rig, encoders=[rig.encoders[0], replace(rig.encoders[1], counts=200)])
    program = compile_native(write_project(tmp_path, quantized_network, mpc=mpc, rig=rig))
    with open_target_port("native", program) as serial_port:
        result = run_with_encoder_feedback(
            Session(serial_port), estimate_convergence_criteria(mpc), quantized_network, rig
        )
    assert result.reasons == [] and abs(result.rollouts.inputs[0, -50:, 3]).max() > 0.3


def test_initial_point_is_not_the_set_point():
    assert choose_initial_point(load_model("swingup").problem) == pytest.approx([0, 0, 0])
    assert choose_initial_point(load_model("balance").problem) == pytest.approx(
        [np.pi + 0.09, 0.6, 45]
    )


@pytest.mark.parametrize("padding", [1, 1_000])
def test_instruction_count_is_exact(tmp_path, padding):
    kernel = f"""
        .text
        .align 4
        .global policy_eval_q
    policy_eval_q:
        entry a1, 32
        .rept {padding}
        movi a2, 0
        .endr
        retw
    """
    edit = (
        "firmware/generated/library/policy_lx6.S",
        export(get_stage().quantized_network)["policy_lx6.S"],
        kernel,
    )
    with run_firmware(tmp_path, get_stage().quantized_network, "emulator", edits=[edit]) as session:
        assert set(session.evaluate(np.zeros((300, 5)))["elapsed"]) == {2 + padding}


def test_vectors_include_boundary_and_unsaturated_inputs():
    quantized_network = quantize(create_linear_gain())
    inputs = generate_test_vectors(quantized_network, 2_000)
    outputs, flags = quantized_network.evaluate_q(inputs)
    assert (
        inputs.shape == (2_000, 3)
        and (inputs == generate_test_vectors(quantized_network, 2_000)).all()
    )
    for edge in (-(2**31), 2**31 - 1, *quantized_network.domain_q):
        assert (inputs == edge).all(axis=1).any()
    assert 0.1 < (flags != 0).mean() < 0.5
    assert (abs(outputs) < outputs.max()).mean() > 0.1
    assert len(generate_test_vectors(quantized_network, 1)) == 1
