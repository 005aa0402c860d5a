"""Invalid sensors, hooks and brake pins are rejected with a message that names the cause."""

import configparser

import pytest

from mpc2c import AS5600, CustomActuator, Encoder, Motor
from mpc2c.errors import InputError
from mpc2c.rig.config import RigConfig
from mpc2c.rig.hardware import check_rig
from support.sensor_bench import HOOKS_PATH, build_bench_rig, get_bench, get_bench_problem
from support.targets import write_project

NIDEC = Motor("drive", pwm=25, direction=26, inverted=True, brake=27)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"imu": {"pins": (34, 22)}}, "pin 34 .* not safe for an I2C bus"),
        ({"imu": {"pins": 21}}, r"a pair \(SDA, SCL\)"),
        ({"imu": {"pins": (22, 21)}}, "pin 22 twice"),
        ({"imu": {"address": 0x36}}, "`address` must be one of"),
        ({"imu": {"gyro_range": 300}}, "one of 250, 500, 1000, 2000, not 300"),
        ({"imu": {"gyro_range": 500}}, "'spin' spans -900 to 900 .* raise `gyro_range`"),
        ({"imu": {"gyro": "y"}}, "must map measurements to axes"),
        ({"imu": {"gyro": {"spin": "w"}}}, "an axis of an MPU6050 must be one of"),
        ({"imu": {"gyro": {"spinn": "y"}}}, "did you mean 'spin'"),
        ({"imu": {"gyro": {}}}, "nothing for the state 'spin'"),
        ({"imu": {"gyro": {"push": "y"}, "accelerometer": {"spin": "y"}}}, "unit of 'push'"),
        ({"imu": {"accelerometer": {"push": "x"}}}, "one axis twice"),
        ({"imu": {"tilt": {"tilt": "x"}}}, "a pair of axes"),
        ({"analog": {"pin": 4}}, "pin 4 .* not safe for an analog input"),
        ({"analog": {"pin": 33}}, "pin 33 twice"),
        ({"analog": {"scale": 0}}, "scale=0"),
        ({"analog": {"offset": 0}}, "'level' spans -1 to 1 .* reads only -4.094 to -0.001"),
        ({"analog": {"limits": (0, 5000)}}, "from 0 to 4095"),
        ({"analog": {"limits": (0.15, 2.45)}}, "integer counts"),
        ({"encoder": {"top_speed": 300}}, "more than 1638 counts in one period"),
        ({"sensors": [AS5600(pins=(21, 22), position="angle")]}, "a list of MPU6050"),
        ({"hooks": None}, "needs a .c or .cpp file"),
        ({"hooks": "missing.c"}, "cannot read missing.c"),
        ({"libraries": "Simple FOC"}, "must be a list"),
        ({"libraries": ["a\n[env:b]"]}, "must be a list"),
        ({"motors": [NIDEC, CustomActuator("power", enable=26)]}, "pin 26 twice"),
        ({"motors": [NIDEC], "sensors": []}, "need a CustomSensor or a CustomActuator"),
        (
            {"encoders": [AS5600(pins=(21, 22), position=name) for name in ("angle", "rate")]},
            "have the address 0x36",
        ),
        (
            {"encoders": [AS5600(pins=(18, 19), position="a"), AS5600(pins=(13, 23), speed="b")]},
            "3 I2C buses",
        ),
        (
            {
                "encoders": [
                    AS5600(pins=(21, 22), position="angle"),
                    Encoder(pins=(18, 19), counts=100, position="rate", relative_to="angle"),
                ]
            },
            "declare the relative angle as a Measurement",
        ),
    ],
)
def test_invalid_device_is_rejected(changes, message):
    network, mpc, _ = get_bench()
    with pytest.raises(InputError, match=message):
        RigConfig(build_bench_rig(**changes), mpc, network).generate_source()


def test_period_must_leave_time_to_read_the_sensors():
    with pytest.raises(InputError, match=r"raise dt to at least 0\.0032"):
        check_rig(build_bench_rig(), get_bench_problem(dt=0.003))


def test_motors_may_share_a_brake_pin():
    motors = [NIDEC, Motor("power", pwm=32, direction=33, inverted=True, brake=27)]
    network, mpc, _ = get_bench()
    table = RigConfig(build_bench_rig(motors=motors), mpc, network).table
    assert [motor["enable_pin"] for motor in table["motors"]] == [27, 27]


def test_hooks_and_libraries_reach_the_project_and_the_checksum(tmp_path):
    network, mpc, rig = get_bench()
    path = tmp_path / "motor.cpp"
    path.write_text(HOOKS_PATH.read_text() + "// edited\n")
    edited = build_bench_rig(hooks=path)
    assert len({RigConfig(r, mpc, network).compute_checksum() for r in (rig, edited)}) == 2
    libraries = ["askuric/Simple FOC@2.3.2", "Wire"]
    write_project(tmp_path, network, mpc=mpc, rig=build_bench_rig(hooks=path, libraries=libraries))
    assert (tmp_path / "firmware/ports/esp32/rig/user_hooks.cpp").read_text() == path.read_text()
    settings = configparser.ConfigParser()
    settings.read(tmp_path / "platformio.ini")
    assert settings["env:esp32dev"]["lib_deps"].strip().splitlines() == libraries
