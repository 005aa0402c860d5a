"""Balance a two-wheeled robot from an IMU and a wheel encoder, and hold its position.

The center of mass lies at an unknown angle from the IMU's axis, and the gyro has an unknown bias.
The controller estimates both. The IMU is at the axle, and both motors get the same voltage.
"""

from casadi import cos, pi, sin

from mpc2c import MPC, MPU6050, Disturbance, Encoder, Input, Measurement, Motor, Plant, Rig, State

GRAVITY, WHEEL_RADIUS = 9.81, 0.04  # m/s^2, m
CONSTANTS = {
    "mass": 1.0,  # kg, with the wheels' inertia
    "moment": 0.06,  # kg m: the body's mass times the height of its center
    "inertia": 9e-3,  # kg m^2, of the body about the axle
    "torque_gain": 0.06,  # N m / V, of both motors
    "damping": 0.02,  # N m s, with the back-EMF
}


def dynamics(x, u, p):
    lean = x.tilt + p.mass_offset
    torque = p.torque_gain * u.voltage - p.damping * (x.speed / WHEEL_RADIUS - x.tilt_rate)
    force = torque / WHEEL_RADIUS + p.moment * sin(lean) * x.tilt_rate**2
    moment, coupling = p.moment * GRAVITY * sin(lean) - torque, p.moment * cos(lean)
    determinant = p.mass * p.inertia - coupling**2
    return {
        "position": x.speed,
        "speed": (p.inertia * force - coupling * moment) / determinant,
        "tilt": x.tilt_rate,
        "tilt_rate": (p.mass * moment - coupling * force) / determinant,
    }


def read_accelerometer(x, u, p):
    return dynamics(x, u, p)["speed"] * cos(x.tilt) - GRAVITY * sin(x.tilt)


plant = Plant(
    dynamics,
    states={
        "position": State("m", region=(-0.3, 0.3)),
        "speed": State("m/s", region=(-0.3, 0.3)),
        "tilt": State("rad", region=(-0.15, 0.15)),
        "tilt_rate": State("rad/s", region=(-1, 1)),
    },
    inputs={"voltage": Input("V", limits=(-12, 12))},
    parameters={
        **CONSTANTS,
        "mass_offset": Disturbance("rad", region=(-0.07, 0.07)),
        "gyro_bias": Disturbance("rad/s", region=(-0.05, 0.05)),
    },
    measurements={
        "wheel": Measurement(lambda x: x.position / WHEEL_RADIUS - x.tilt, "rad", noise=pi / 2500),
        "gyro": Measurement(lambda x, u, p: x.tilt_rate + p.gyro_bias, "rad/s", noise=2e-3),
        "accelerometer": Measurement(read_accelerometer, "m/s^2", noise=0.05),
    },
)
problem = MPC(
    plant,
    dt=0.01,
    horizon=30,
    cost=lambda x, u: 20 * x.position**2 + 10 * x.tilt**2 + 0.1 * x.tilt_rate**2 + 0.01 * u[0] ** 2,
    terminal_cost="lqr",
    setpoint={"position": 0},
)

# The IMU's x axis points forward and its z axis up. Both H-bridges are wired to the same pins.
imu = MPU6050(
    pins=(21, 22), gyro={"gyro": "y"}, accelerometer={"accelerometer": "x"}, accelerometer_range=8
)
rig = Rig(
    encoders=[Encoder(pins=(18, 19), counts=1440, position="wheel")],
    sensors=[imu],
    motors=[Motor("voltage", pwm=25, direction=(26, 27))],
    button=4,
    led=2,
)
