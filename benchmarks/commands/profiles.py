"""Compare one engine that has a profile for each batch size with an engine tuned for each.

All are tuned on the same rows, and then timed in turn at each batch size.
"""

from __future__ import annotations

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import autotune
from autotune.execute.timing import interleaved
from benchmarks.jobs import machine_to_itself


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path)
    parser.add_argument("samples", type=Path, help="an .npz file with a stack of batches")
    parser.add_argument("--max-err", type=float, required=True)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--trials", type=int, help="the most builds in each search")
    parser.add_argument("--timeout", type=float, help="the seconds for each search")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()
    with np.load(arguments.samples) as stacks:
        rows = {name: np.concatenate(stack) for name, stack in stacks.items()}
    shapes = {
        batch: {name: (batch, *array.shape[1:]) for name, array in rows.items()}
        for batch in arguments.batches
    }

    def tuned(title: str, opt_shapes: list[dict[str, tuple[int, ...]]]) -> autotune.Result:
        settings = {
            name: getattr(arguments, name) for name in ("trials", "timeout", "jobs", "backend")
        }
        result = autotune.tune(
            arguments.model, arguments.max_err, data=rows, opt_shapes=opt_shapes, **settings
        )
        record = result.to_dict()
        sizes = {name: record["engine"][name] for name in ("size", "device_memory")}
        print(f"{title}: {result.verdict} {record['winner']['precisions']} {sizes}", flush=True)
        for profile in record["profiles"]:
            print(f"  {profile['latency_ms']} ms, errors {profile['errors']}", flush=True)
        return result

    together = tuned("One engine", list(shapes.values()))
    for batch in arguments.batches:
        alone = tuned(f"Batch {batch} alone", [shapes[batch]])
        sample = {name: array[:batch] for name, array in rows.items()}
        print(f"At batch {batch}: {_compared(together, alone, sample)}", flush=True)


def _compared(together: autotune.Result, alone: autotune.Result, sample: dict) -> str:
    with ExitStack() as stack:
        runners = [stack.enter_context(autotune.load(r))._runner for r in (together, alone)]
        for runner in runners:
            runner.run(sample)
        with machine_to_itself():
            shared, own = interleaved([partial(runner.time, sample) for runner in runners])
    if shared is None or own is None:
        return "a simulation times nothing"
    return (
        f"one engine {shared.median:.4f} ms, tuned alone {own.median:.4f} ms, "
        f"ratio {shared.median / own.median:.3f}"
    )
