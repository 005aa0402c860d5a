"""An invalid or unsafe rig is rejected with a message that names the cause."""

from math import tau

import pytest

from mpc2c import MPC, Encoder, Input, Motor, Parameter, Plant, Rig, State
from mpc2c.errors import InputError
from mpc2c.link.live import LiveRig
from mpc2c.rig.config import RigConfig
from mpc2c.rig.hardware import check_rig
from mpc2c.target.esp32 import MAX_COUNTS_PER_SECOND
from support.rigs import (
    build_linear_case,
    build_servo,
    build_stage_problem,
    build_stage_rig,
    connect_native,
    get_stage,
)


def build_encoder(**changes):
    return Encoder(
        **{
            "pins": (21, 22),
            "counts": 100,
            "position": "position",
            "speed": "speed",
            "travel": 0.04,
        }
        | changes
    )


def build_rig_with_encoder(**changes):
    return build_stage_rig(encoders=[build_encoder(**changes), build_stage_rig().encoders[1]])


def build_rig_with_motor(name="force", **changes):
    motor = Motor(name, **{"pwm": 25, "direction": 26} | changes)
    return build_stage_rig(motors=[build_stage_rig().motors[0], motor])


@pytest.mark.parametrize(
    ("build_rig", "message"),
    [
        (lambda: build_rig_with_motor(pwm=34), "pin 34 .* not safe for a motor"),
        (lambda: build_rig_with_motor(pwm=14), "pin 14 .* not safe for a motor"),
        (lambda: build_rig_with_motor(pwm=16), "pin 16 .* not safe for a motor"),
        (lambda: build_rig_with_motor(direction=17), "pin 17 .* not safe for a motor"),
        (lambda: build_rig_with_motor(frequency=499), "frequency=499, .* dt=0.01: .* at least 500"),
        (lambda: build_rig_with_motor(pwm=25.0), "not safe"),
        (lambda: build_rig_with_motor(pwm=4), "pin 4 twice"),
        (lambda: build_rig_with_motor(direction=None), "one or two `direction` pins"),
        (lambda: build_rig_with_motor(dead_zone=20), "from 0 to 0.9"),
        (lambda: build_rig_with_motor(frequency=100_000), "hertz"),
        (lambda: build_rig_with_motor(inverted="no"), "True or False"),
        (lambda: build_rig_with_motor(full_scale=1), "exceed full_scale=1"),
        (lambda: build_rig_with_motor("forse"), "did you mean 'force'"),
        (lambda: build_rig_with_encoder(pins=(6, 7)), "not safe for an encoder"),
        (lambda: build_rig_with_encoder(pins=21), "a pair"),
        (lambda: build_rig_with_encoder(counts=0), "above zero"),
        (lambda: build_rig_with_encoder(zero=float("nan")), "finite"),
        (lambda: build_rig_with_encoder(speed=None), "nothing for the state 'speed'"),
        (lambda: build_rig_with_encoder(speed="spin"), "'spin' is used twice"),
        (lambda: build_rig_with_encoder(relative_to="speed"), "forms a cycle"),
        (lambda: build_rig_with_encoder(relative_to="spinn"), "did you mean 'spin'"),
        (lambda: build_rig_with_encoder(travel=tau), "'position' is in m, .* set `travel`"),
        (
            lambda: build_rig_with_encoder(position="speed", speed="position"),
            "'position' is not the derivative of",
        ),
        (lambda: build_rig_with_encoder(counts=1e7), "counter cannot follow"),
        (lambda: build_rig_with_encoder(counts=28_000), "more than 12000 counts in one period"),
        (lambda: build_rig_with_encoder(zero=1e12), "far outside"),
        (lambda: build_stage_rig(button=0), "not safe for the button"),
        (
            lambda: build_stage_rig(motors=build_stage_rig().motors[:1]),
            "nothing for the input 'force'",
        ),
        (lambda: build_stage_rig(encoders=build_encoder()), "must be a list"),
        (lambda: build_stage_rig(link_timeout=float("inf")), "finite"),
        (lambda: "rig", "must be a Rig"),
    ],
)
def test_invalid_rig_is_rejected(build_rig, message):
    with pytest.raises(InputError, match=message):
        RigConfig(build_rig(), get_stage().mpc, get_stage().quantized_network).generate_source()


def test_period_below_timer_minimum_is_rejected():
    with pytest.raises(InputError, match="dt must be from"):
        check_rig(build_stage_rig(), build_stage_problem(dt=1e-5))


def test_module_memory_pins_are_accepted_for_an_encoder():
    table = RigConfig(
        build_rig_with_encoder(pins=(16, 17)), get_stage().mpc, get_stage().quantized_network
    ).table
    assert table["encoders"][0]["pins"] == [16, 17]


def test_count_rate_above_glitch_filter_limit_is_rejected():
    quantized_network, mpc, rig = build_servo(
        dt=0.001, counts=500_000
    )  # About 2,400 counts in one period.
    with pytest.raises(InputError, match=r"can reach 2,3\d\d,\d+ counts a second"):
        RigConfig(rig, mpc, quantized_network).generate_source()


def test_overspeed_threshold_stays_below_glitch_filter_limit():
    quantized_network, mpc, rig = build_servo(dt=0.001, counts=300_000)
    (table,) = RigConfig(rig, mpc, quantized_network).table["encoders"]
    assert table["max_counts_per_step"] == pytest.approx(MAX_COUNTS_PER_SECOND * mpc.dt, abs=2)


def build_turntable(usage, reference=None, periodic=False, **parameter_options):
    """Return an MPC and a rig whose run-time parameter `value` is used only in `usage`."""

    def select_value(p, location):
        return p.value if usage == location else 0

    plant = Plant(
        lambda x, u, p: {"angle": x.rate, "rate": 9 * u.drive - select_value(p, "dynamics")},
        states={"angle": State(region=(-3, 3), periodic=periodic), "rate": State(region=(-4, 4))},
        inputs={"drive": Input(limits=(-1, 1))},
        parameters={"value": Parameter(**{"region": (0, 1)} | parameter_options)},
    )
    mpc = MPC(
        plant,
        dt=0.01,
        horizon=10,
        cost=lambda x, u, p: (x.angle - select_value(p, "cost")) ** 2 + u.drive**2,
        constraints=lambda x, u, p: {"speed": x.rate <= 2 + select_value(p, "constraints")},
        reference=reference and {"value": reference},
    )
    encoders = [Encoder(pins=(18, 19), counts=2000, position="angle", speed="rate")]
    return mpc, Rig(encoders=encoders, motors=[Motor("drive", pwm=25, direction=26)])


@pytest.mark.parametrize(
    ("usage", "options", "message"),
    [
        ("dynamics", {}, "parameter 'value', and nothing on the rig measures it: make it a const"),
        ("dynamics", {"nominal": 0.5}, "nothing on the rig measures it"),
        ("dynamics", {"reference": [0, 0.5]}, "nothing on the rig measures it"),
        ("dynamics", {"tracks": "angle"}, "nothing on the rig measures it"),
        ("constraints", {}, "a constraint depends on .* 'value'.* give it `nominal`"),
        ("cost", {"nominal": 1.5}, r"value=1.5, outside .* region=\(0, 1\)"),
        ("cost", {"nominal": -1, "tracks": "angle", "periodic": True}, "value=-1, outside"),
    ],
)
def test_parameter_that_firmware_cannot_supply_is_rejected(usage, options, message):
    mpc, rig = build_turntable(usage, **options)
    with pytest.raises(InputError, match=message):
        check_rig(rig, mpc)


@pytest.mark.parametrize(
    ("usage", "options", "expected_values"),
    [
        ("cost", {}, [0.5]),
        ("constraints", {"nominal": 1}, [1]),
        ("constraints", {"reference": [0, 0.25]}, [0, 0.25]),
    ],
)
def test_commanded_parameter_is_stored_in_firmware(usage, options, expected_values):
    mpc, rig = build_turntable(usage, **options)
    quantized_network = build_linear_case(mpc, rig, {"angle": -1, "value": 1}).quantized_network
    values = (
        RigConfig(rig, mpc, quantized_network).encode_reference()[:, 0]
        * quantized_network.input_steps[2]
    )
    assert values == pytest.approx(expected_values, abs=1e-3)


def test_host_cannot_send_periodic_reference_outside_its_region(tmp_path):
    mpc, rig = build_turntable("cost", periodic=True, tracks="angle", region=(2, 4))
    case = build_linear_case(mpc, rig, {"rate": -1})
    with connect_native(tmp_path, case) as session:
        session.start_simulation()
        live_rig = LiveRig(session)
    expected = case.quantized_network.encode([0, 0, 3.5])[2]
    assert live_rig.reference_row({"value": 3.5})[2] == pytest.approx(expected, abs=1024)
    with pytest.raises(InputError, match="value must be from 2 to 4, not 1"):
        live_rig.reference_row({"value": 1})
