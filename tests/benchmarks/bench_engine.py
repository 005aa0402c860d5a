"""The rollout engine beside the validation simulator: steps per CPU second, on the swing-up."""

import time
from dataclasses import replace

import numpy as np

from mpc2c.loop.criteria import estimate_convergence_criteria
from mpc2c.loop.rollout import simulate
from mpc2c.training.policy.engine import RolloutEngine, Scenarios
from mpc2c.training.policy.kernels import LossConfig
from mpc2c.training.policy.network import PolicyFamily
from support.plants import built_in

ROLLOUT_COUNT, STEP_COUNT, REPEAT_COUNT = 4_096, 200, 20


def measure_rate(function, repeat_count):
    function()  # compiles
    start_time = time.process_time()
    for _ in range(repeat_count):
        function()
    return repeat_count * ROLLOUT_COUNT * STEP_COUNT / (time.process_time() - start_time)


def main():
    criteria, rng = estimate_convergence_criteria(built_in("swingup")), np.random.default_rng(0)
    cases = criteria.sample_cases(ROLLOUT_COUNT, rng)
    family = PolicyFamily.create(criteria, cases.initial_states, "relu")
    # With almost no torque the pendulum neither settles nor diverges, so no rollout ends early.
    policy = family.create_policy((12,), rng)
    policy = policy.with_parameters(1e-3 * policy.parameters)
    engine = RolloutEngine(criteria, family, LossConfig(transient_cost=1), max_delay=2)
    scenarios = Scenarios.from_cases(cases, (1, 1, 1))
    blocks = engine.pack(replace(scenarios, delays=scenarios.delays + 1), STEP_COUNT)
    sizes, parameters, network = policy.sizes, policy.parameters, policy.to_network()
    rows = {
        "engine": (lambda: engine.simulate(sizes, parameters[None], blocks), REPEAT_COUNT),
        "with gradients": (lambda: engine.differentiate(sizes, parameters, blocks), REPEAT_COUNT),
        "simulator": (lambda: simulate(criteria.mpc, network, cases.initial_states, STEP_COUNT), 2),
    }
    for name, arguments in rows.items():
        print(f"{name:15}{measure_rate(*arguments) / 1e6:7.1f} million steps per CPU second")


if __name__ == "__main__":
    main()
