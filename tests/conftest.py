"""Settings for the whole suite."""

import os

from hypothesis import settings

# Tests run side by side, where a thread pool in each process only adds contention.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

pytest_plugins = ["support.commands", "support.runs"]
