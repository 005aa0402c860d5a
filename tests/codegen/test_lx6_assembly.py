"""The LX6 pipeline model, the scheduler and the register allocator.

The model is compared with the cycle counts in esp-dsp's docs/esp_bm_results.csv. Each routine is
represented only by its loops and by the distances from its loads to their uses.
"""

import pytest

from mpc2c.codegen.backends.lx6.assembly import (
    AssemblyEmitter,
    Instruction,
    Loop,
    schedule_instructions,
    simulate_pipeline,
)

NOP = Instruction("nop")
OVERHEAD_CYCLES = 13
"""The benchmark's own overhead: 1,047 cycles for dsps_dotprod_f32, minus its 1,034 instructions."""


def create_mac_with_load(target, pointer, *factors):
    return Instruction("mula.dd.ll.ldinc", (target, pointer, *factors))


def create_accumulator_read():
    halves = [Instruction("rsr", (register, "acc")) for register in ("a8", "a9")]
    return [*halves, Instruction("src", ("a8", "a8", "a9"))]


def test_model_matches_dsps_dotprod_s16():
    body = [
        create_mac_with_load("m0", "a2", "m0", "m2"),
        create_mac_with_load("m2", "a3", "m1", "m3"),
        create_mac_with_load("m1", "a2", "m1", "m3"),
        create_mac_with_load("m3", "a3", "m0", "m2"),
    ]
    model = simulate_pipeline(
        [*[NOP] * 20, Loop("a7", 63, body), *[NOP] * 9, *create_accumulator_read()]
    )
    assert model.instruction_count == 285
    assert model.cycle_count + OVERHEAD_CYCLES == pytest.approx(437, rel=0.03)


def test_model_matches_dspm_mult_s16():
    term = [Instruction("l16si", ("a8", "a13", 0)), NOP, Instruction("mula.ad.ll", ("a8", "m3"))]
    inner_loop = Loop("a6", 8, [Instruction("ldinc", ("m3", "a12")), *term, *term])
    column_loop = Loop(
        "a10",
        16,
        [*[NOP] * 4, inner_loop, *create_accumulator_read(), *[NOP] * 3],
        is_hardware=False,
    )
    model = simulate_pipeline(
        [*[NOP] * 19, Loop("a5", 16, [*[NOP] * 3, column_loop], is_hardware=False)]
    )
    assert model.instruction_count == 17_763
    assert model.cycle_count + OVERHEAD_CYCLES == pytest.approx(24_697, rel=0.03)


def test_model_matches_dspm_mult_f32_with_only_branch_and_loop_penalties():
    column_loop = Loop(
        "a11", 16, [*[NOP] * 6, Loop("a6", 16, [NOP] * 5), *[NOP] * 2], is_hardware=False
    )
    model = simulate_pipeline(
        [*[NOP] * 8, Loop("a9", 16, [*[NOP] * 2, column_loop], is_hardware=False)]
    )
    assert model.instruction_count == 23_368
    assert model.cycle_count + OVERHEAD_CYCLES == pytest.approx(24_659, rel=0.01)


def test_scheduler_fills_stall_only_with_independent_instruction():
    load, use = Instruction("l32i", ("a7", "a2", 0)), Instruction("add", ("a8", "a7", "a9"))
    clobber, independent = Instruction("movi", ("a9", 1)), Instruction("movi", ("a10", 1))
    assert schedule_instructions([load, use, clobber, independent]) == [
        load,
        independent,
        use,
        clobber,
    ]


def test_cached_constant_is_loaded_once():
    asm = AssemblyEmitter(["a7", "a8"])
    for _ in range(2):
        with asm.register_scope():
            assert asm.get_constant_register(5) == "a7"
    assert len(asm.code) == 1


def test_allocating_register_invalidates_its_cached_constant():
    """A loop counter is allocated before the loop's body is emitted, and loaded only afterward."""
    asm = AssemblyEmitter(["a7", "a8"])
    with asm.register_scope():
        asm.get_constant_register(0), asm.get_constant_register(1)
    counter = asm.allocate_register()
    assert asm.get_constant_register(0) != counter
