"""How many workers this machine has the cores and the memory for."""

from __future__ import annotations

import os

import psutil

from autotune.evaluate.engines import engine_calls
from autotune.runtimes import machine

_MOST_JOBS = 6
_WEIGHT_COPIES = 6  # that a worker holds while it rewrites, parses and builds


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def jobs_that_fit(
    runtime: engine_calls.Description, weight_bytes: int, *, builds_in_turn: bool = False
) -> int:
    """Return how many workers to start. Builds that time kernels must not run side by side."""
    if runtime.gpu_id is None or (runtime.capabilities.builds_use_gpu and not builds_in_turn):
        return 1
    return max(1, min(_MOST_JOBS, cores() // 2, workers_that_fit(runtime, weight_bytes)))


def workers_that_fit(runtime: engine_calls.Description, weight_bytes: int) -> int:
    on_host = runtime.resident_bytes + _WEIGHT_COPIES * weight_bytes
    on_gpu = 2**30 + 3 * weight_bytes
    free = psutil.virtual_memory().available
    if runtime.gpu_id is None:
        fit = free // on_host
    elif machine.shares_memory():
        fit = free // (on_host + on_gpu)
    else:
        fit = min(free // on_host, (machine.free_gpu_bytes(runtime.gpu_id) or 0) // on_gpu)
    return int(fit * 3 // 4)
