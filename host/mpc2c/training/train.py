"""The entry point of training, which selects the method for a problem."""

from collections.abc import Callable
from typing import Any

from threadpoolctl import threadpool_limits

from mpc2c.errors import CheckError
from mpc2c.loop.criteria import ConvergenceCriteria, estimate_convergence_criteria
from mpc2c.network.dense import Network
from mpc2c.parallel import ProgressCallback, ignore_progress
from mpc2c.problem.mpc import MPC
from mpc2c.problem.program import Program
from mpc2c.sampling.sample import Samples
from mpc2c.training.options import Checkpoint, TrainingResult, TrainOptions
from mpc2c.training.policy.search import train_policy


def train_network(
    problem: MPC | ConvergenceCriteria | Program,
    samples: Samples,
    options: TrainOptions | None = None,
    *,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
    note: Callable[[str], None] = lambda _: None,
    initial_network: Network | None = None,
    checkpoint: Checkpoint | None = None,
) -> TrainingResult:
    """Train a network to replace the solver of `problem`. An MPC may be given as its criteria.

    `note` receives a line on each candidate, as soon as it is evaluated. `initial_network` is a
    warm start, with the same signals as `problem`. `checkpoint` is loaded first, and saved to as
    training proceeds. The paper's recipe uses neither.
    """
    options = options or TrainOptions()
    if not len(samples.inputs):
        raise CheckError("no sample was solved, so there is nothing to train on: see `mpc2c check`")
    source = estimate_convergence_criteria(problem) if isinstance(problem, MPC) else problem
    common: dict[str, Any] = {"seed": seed, "progress": progress, "note": note}
    starts: dict[str, Any] = {"initial_network": initial_network, "checkpoint": checkpoint}
    # Multithreading would make the summation order depend on the machine.
    if isinstance(source, ConvergenceCriteria) and options.recipe == "default":
        with threadpool_limits(1):
            return train_policy(source, samples, options, **common, **starts)

    # Deferred, because torch is slow to import.
    from mpc2c.training.optimizers import single_torch_thread
    from mpc2c.training.regression.paper_recipe import train_paper_recipe
    from mpc2c.training.regression.search import train_program

    with single_torch_thread(), threadpool_limits(1):
        if isinstance(source, Program) and options.recipe == "default":
            return train_program(source, samples, options, **common, **starts)
        return train_paper_recipe(source, samples, options, **common)
