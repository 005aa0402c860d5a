"""Three heaters warm the air in a duct toward a target temperature.

The steady temperature obeys -diffusivity T'' + speed T' + cooling (T - room) = heating, with
T = inflow at the inlet and T' = 0 at the outlet. It is discretized by upwind finite volumes.
"""

import numpy as np
from casadi import Opti, sumsqr, vertcat

from mpc2c import Program

CELL_COUNT, LENGTH = 24, 2.0  # m
SPEED, DIFFUSIVITY = 1.0, 0.02  # m/s, m^2/s
COOLING_RATE, ROOM_TEMPERATURE = 0.4, 18.0  # 1/s, degC
HEAT_CAPACITY = 0.024  # kJ/(K m), of the air in a duct of 0.02 m^2
HEATER_POSITIONS, HEATER_WIDTH, MAX_POWER = (0.25, 0.85, 1.45), 0.12, 0.4  # m, m, kW

dx = LENGTH / CELL_COUNT
cell_centers = dx * (np.arange(CELL_COUNT) + 0.5)
heater_profiles = np.exp(-(((cell_centers[:, None] - HEATER_POSITIONS) / HEATER_WIDTH) ** 2))
heater_profiles /= dx * heater_profiles.sum(axis=0)

opti = Opti()
temperature, power = opti.variable(CELL_COUNT), opti.variable(len(HEATER_POSITIONS))
inflow, target = opti.parameter(), opti.parameter()

upstream = vertcat(inflow, temperature[:-1])
downstream = vertcat(temperature[1:], temperature[-1])
diffusion = DIFFUSIVITY * (upstream - 2 * temperature + downstream) / dx**2
convection = SPEED * (temperature - upstream) / dx
cooling = COOLING_RATE * (temperature - ROOM_TEMPERATURE)
balance = convection - diffusion + cooling == heater_profiles @ power / HEAT_CAPACITY
opti.subject_to(balance)
opti.subject_to(opti.bounded(0, power, MAX_POWER))
opti.minimize(dx * sumsqr(temperature - target) + 100 * sumsqr(power))

problem = Program(
    opti,
    inputs={"inflow": (inflow, (5, 25), "degC"), "target": (target, (20, 40), "degC")},
    outputs={"power": (power, "kW")},
)
