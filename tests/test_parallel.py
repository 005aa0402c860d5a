import os
import signal
import subprocess
import sys
import time

import pytest
from distributed import LocalCluster

from mpc2c.errors import InputError
from mpc2c.parallel import map_parallel


def test_scheduler_disconnect_raises_input_error():
    settings = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with LocalCluster(n_workers=1, silence_logs=50, **settings) as cluster:
        results = map_parallel(time.sleep, [(0.1,)] * 300, cluster.scheduler_address)
        next(results)
        for connection in list(cluster.scheduler.client_comms.values()):
            cluster.loop.add_callback(connection.abort)
        with pytest.raises(InputError, match="lost the connection to the Dask scheduler"):
            list(results)


# Two workers, whatever the core count. Each task appears to loky to add 1 GB.
WORKER_SCRIPT = """
import os, signal, time, joblib
from mpc2c.errors import Mpc2cError
from mpc2c.parallel import map_parallel

def report_growing_memory():
    from joblib.externals.loky import process_executor as executor
    executor._MEMORY_LEAK_CHECK_DELAY = 0
    executor.usage = getattr(executor, "usage", 0) + 10**9
    executor._get_memory_usage = lambda *_, **__: executor.usage
    return os.getpid()

joblib._parallel_backends.cpu_count = lambda: 2
print(len(set(map_parallel(report_growing_memory, [()] * 8))) <= 2)
try:
    list(map_parallel(os._exit, [(1,)] * 2))
except Mpc2cError as error:
    print(error)
results = map_parallel(time.sleep, [(0,), (600,), (600,)])
next(results)
print("killing", flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_workers_are_not_restarted_for_memory_and_end_with_a_killed_parent():
    process = subprocess.Popen(
        [sys.executable, "-c", WORKER_SCRIPT],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output = process.communicate(timeout=120)[0]  # A live worker holds the pipe open.
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert process.returncode == -signal.SIGKILL
    assert output.startswith("True\na worker process was killed") and "killing" in output
    assert "A worker stopped" not in output
