"""Memory on the host and the GPU over 100 trials: python benchmarks/footprint.py BACKEND

The search would stop sooner by itself, so plain TPE proposes the policies. The model has 32 MiB of
weights, so an engine leaked by each trial would add over a gigabyte.
"""

from __future__ import annotations

import sys
import tempfile
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import optuna
import psutil
import pynvml
import searches
from stacks import write_stack

TRIALS, STRETCH = 100, 20


def in_use(gpu: str | None) -> tuple[int, int]:
    """By this process and its workers."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    on_host = sum(process.memory_info().rss for process in family)
    if gpu is None:
        return on_host, 0
    pynvml.nvmlInit()
    users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(gpu))
    pids = {process.pid for process in family}
    return on_host, sum(user.usedGpuMemory or 0 for user in users if user.pid in pids)


def main(backend: str) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    readings: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        files = write_stack(Path(folder), blocks=8, width=1024, batch=256)
        with searches.opened(*files, 2e-3, TRIALS, backend, jobs=2) as tuner:
            gpu, done = tuner.session.description.gpu_id, threading.Event()

            def watch() -> None:
                while not done.wait(0.1):
                    with suppress(psutil.NoSuchProcess):
                        readings[min(tuner.trials.count, TRIALS - 1) // STRETCH].append(in_use(gpu))

            threading.Thread(target=watch, daemon=True).start()
            searches.plain_tpe(tuner)
            done.set()
    print("| Trials | Peak on the host, MiB | Peak on the GPU, MiB |\n|---|---|---|")
    for stretch, found in sorted(readings.items()):
        host, device = (max(column) >> 20 for column in zip(*found, strict=True))
        print(f"| {stretch * STRETCH + 1} to {(stretch + 1) * STRETCH} | {host} | {device} |")


if __name__ == "__main__":
    main(sys.argv[1])
