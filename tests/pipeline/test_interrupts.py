"""A signal inside a solver stops the command as Ctrl-C does, and stores nothing from that solve."""

import signal
from contextlib import suppress

import casadi as ca
import pytest

from mpc2c.sampling import sample
from support.runs import PROGRAM, create_project


def interrupt_ipopt():
    x = ca.SX.sym("x", 20)
    cost = ca.sumsqr(1 - x) + 100 * ca.sumsqr(x[1:] - x[:-1] ** 2)
    options = {"ipopt.print_level": 0, "ipopt.sb": "yes", "print_time": False}
    solver = ca.nlpsol("solver", "ipopt", {"x": x, "f": cost}, options)
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    while True:
        solver(x0=-1)


def discard_interrupt():
    with suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGALRM)


@pytest.mark.parametrize("interrupt", [interrupt_ipopt, discard_interrupt])
def test_signal_in_a_solver_keeps_the_earlier_shards(tmp_path, monkeypatch, request, interrupt):
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGALRM, previous_handler))
    project, sample_shards = create_project(tmp_path, PROGRAM), sample.sample_shards

    def interrupt_second_shard(problem, indices, **options):
        ((_, shard),) = sample_shards(problem, [0], **options)
        yield 0, shard
        interrupt()
        yield 1, shard

    monkeypatch.setattr(sample, "sample_shards", interrupt_second_shard)
    with pytest.raises(KeyboardInterrupt):
        project.run("sample", samples=5_000)
    assert [path.name for path in project.output_directory.glob("samples/*")] == ["000000.npz"]
    assert signal.getsignal(signal.SIGALRM) is signal.default_int_handler
