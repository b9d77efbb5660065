"""Memory on the host and the GPU over 100 trials: python benchmarks/footprint.py BACKEND

The search would stop sooner by itself, so the policies are random. The model has 32 MiB of
weights, so an engine leaked by each trial would add over a gigabyte.
"""

from __future__ import annotations

import random
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml
from stacks import write_stack

from autotune.backends.base import Settings
from autotune.budget import Budget
from autotune.graph.load import load_model
from autotune.measure.prepare import prepare
from autotune.measure.session import Session
from autotune.policy import Policy
from autotune.search.engines import Engines
from autotune.search.history import Origin, Proposal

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
    readings: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, Session(backend, Settings()) as session:
        model, data = write_stack(Path(folder), blocks=8, width=1024, batch=256)
        problem = prepare(
            model, load_model(model), Budget.parse(1), data=data, reference=None, profile={}
        )
        session.take(problem, 2)
        names, rng = [layer.node.name for layer in problem.layers.active], random.Random(0)
        engines, started, done = Engines(session, None), 0, 0
        while done < TRIALS:
            if started < TRIALS and session.pool.has_room:
                mix = {name: rng.choice(["fp16", "fp32"]) for name in names}
                engines.start(Proposal(Policy(default="fp32", layers=mix), Origin.SAMPLED))
                started += 1
            with suppress(psutil.NoSuchProcess):
                readings[done // STRETCH].append(in_use(session.description.gpu_id))
            done += len(engines.collect())
            engines.keep_only(())
    print("| Trials | Peak on the host, MiB | Peak on the GPU, MiB |\n|---|---|---|")
    for stretch, found in sorted(readings.items()):
        host, device = (max(column) >> 20 for column in zip(*found, strict=True))
        print(f"| {stretch * STRETCH + 1} to {(stretch + 1) * STRETCH} | {host} | {device} |")


if __name__ == "__main__":
    main(sys.argv[1])
