"""Hold an exothermic stirred-tank reaction, A -> B, at its unstable operating point.

The feed rate and the coolant's temperature are the inputs, and the tank must stay below 358 K.
"""

from casadi import exp

from mpc2c import MPC, Input, Plant, State

VOLUME = 100  # L
FEED_CONCENTRATION, FEED_TEMPERATURE = 1.0, 350  # mol/L, K
MINUTE = 60  # s


def dynamics(x, u, p):
    dilution = u.feed / VOLUME / MINUTE
    reaction = p.rate_at_350 * exp(25 - 8750 / x.temperature) * x.concentration
    return {
        "concentration": dilution * (FEED_CONCENTRATION - x.concentration) - reaction,
        "temperature": dilution * (FEED_TEMPERATURE - x.temperature)
        + p.heating * reaction
        + p.cooling * (u.coolant - x.temperature),
    }


def state_cost(x):
    return ((x.concentration - 0.5) / 0.05) ** 2 + ((x.temperature - 350) / 10) ** 2


plant = Plant(
    dynamics,
    states={
        "concentration": State("mol/L", region=(0.3, 0.7)),
        "temperature": State("K", region=(340, 356), limits=(320, 358)),
    },
    inputs={"feed": Input("L/min", limits=(60, 140)), "coolant": Input("K", limits=(270, 330))},
    parameters={
        "rate_at_350": 1 / MINUTE,  # 1/s
        "heating": 200,  # K L/mol
        "cooling": 2 / MINUTE,  # 1/s
    },
)
problem = MPC(
    plant,
    dt=2,
    horizon=30,
    cost=lambda x, u: state_cost(x) + ((u.feed - 100) / 30) ** 2 + ((u.coolant - 300) / 30) ** 2,
    terminal_cost=lambda x: 10 * state_cost(x),
    setpoint={"concentration": 0.5, "temperature": 350},
)
