"""Run independent tasks on the host's cores or on a Dask cluster, and report progress."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from functools import cache
from multiprocessing import Pipe
from multiprocessing.connection import wait
from threading import Thread
from typing import Any

from mpc2c.errors import InputError, MissingToolError, Mpc2cError

_CONNECT_TIMEOUT_S = 10
_WORKER_TIMEOUT_S = 60

ProgressCallback = Callable[[str, int, int], None]
"""Called with the task's description, the number of completed items and the total."""


def ignore_progress(task: str, done: int, total: int) -> None:
    """The default `ProgressCallback`."""


def count_workers() -> int:
    """Return the number of processes among which `map_parallel` divides tasks on this host."""
    from joblib import cpu_count  # Deferred, because it is slow to import.

    return int(cpu_count())


def map_parallel[Result](
    function: Callable[..., Result], tasks: Sequence[tuple[Any, ...]], scheduler: str | None = None
) -> Iterator[Result]:
    """Yield `function(*task)` for each task, in order. `scheduler` is a Dask address."""
    if scheduler is not None:
        return _map_on_cluster(function, tasks, scheduler)
    return _map_on_host(function, tasks)


def _map_on_host[Result](
    function: Callable[..., Result], tasks: Sequence[tuple[Any, ...]]
) -> Iterator[Result]:
    from joblib import Parallel, delayed  # Deferred, because it is slow to import.

    workers = Parallel(
        n_jobs=-1 if len(tasks) > 1 else 1,
        return_as="generator",
        max_nbytes=None,
        initializer=_initialize_worker,
        initargs=(_open_watchdog_pipe()[0],),
    )
    try:
        yield from workers(delayed(function)(*task) for task in tasks)
    except BrokenExecutor as error:
        raise Mpc2cError(
            "a worker process was killed or crashed. If memory ran out, set LOKY_MAX_CPU_COUNT "
            "to a smaller number of workers"
        ) from error


@cache
def _open_watchdog_pipe() -> tuple[Any, Any]:
    """Return the read and write ends of a pipe that only this process's exit closes."""
    return Pipe(duplex=False)


def _initialize_worker(watchdog_pipe: Any) -> None:
    from joblib.externals.loky import process_executor

    def exit_with_parent() -> None:
        wait([watchdog_pipe])
        os._exit(1)

    Thread(target=exit_with_parent, daemon=True).start()
    # A terminal sends Ctrl-C to every process. The parent handles it, and stops the workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # With psutil installed, loky takes 300 MB of growth for a leak, restarts the worker and warns.
    # A task that imports torch exceeds that, and loky has no public setting for it.
    process_executor._MAX_MEMORY_LEAK_SIZE = float("inf")


def _map_on_cluster[Result](
    function: Callable[..., Result], tasks: Sequence[tuple[Any, ...]], scheduler: str
) -> Iterator[Result]:
    try:
        from distributed import Client, KilledWorker
        from distributed.comm import CommClosedError
    except ImportError:
        raise MissingToolError("--scheduler needs Dask: pip install distributed") from None
    try:
        client = Client(scheduler, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"no Dask scheduler responds at {scheduler}: start one with `dask scheduler`"
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_S)
        except TimeoutError:
            raise InputError(
                f"no worker connected within {_WORKER_TIMEOUT_S} s: run `dask worker {scheduler}`"
            ) from None
        # The scheduler reruns a dead worker's tasks. Popping frees each result once it is yielded.
        futures = [client.submit(function, *task, pure=False) for task in tasks][::-1]
        try:
            while futures:
                yield futures.pop().result()
        except (CancelledError, CommClosedError) as error:
            raise InputError(
                f"lost the connection to the Dask scheduler at {scheduler}: restart it, and "
                "repeat the command to resume"
            ) from error
        except KilledWorker as error:
            raise InputError(
                "one task killed several Dask workers: see their logs, and check their memory"
            ) from error
