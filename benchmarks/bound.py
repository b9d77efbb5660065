"""How often the stated bound on unseen inputs holds, by resampling real inputs' errors.

    python benchmarks/bound.py MODELS [NAME ...] [--backend simulate]

Each model has a ladder of policies, with ever more of its products in fp32. Their errors on all of
its rows are the population, so the true share over any budget is known. A resampling draws a
budget, and rows to search on and to hold out. The winner is chosen as the search would choose it.
"""

from __future__ import annotations

import argparse
import itertools
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import stock
from inputs import FILES, batches

from autotune.backends.base import Settings
from autotune.budget import Budget, Check
from autotune.graph.load import load_model
from autotune.measure import tasks
from autotune.measure.bound import chance_left, steps_over, upper_bound
from autotune.measure.items import Items, largest
from autotune.measure.prepare import prepare
from autotune.measure.session import Session
from autotune.policy import Options, Policy
from autotune.search.acceptance import Acceptance
from autotune.search.history import History, Origin, Rejected, Trial
from autotune.search.setting import Observed, Setting
from autotune.search.space import Point

RUNGS, RESAMPLINGS = 8, 400
WAYS = {"Default": (96, 32, None), "Reckless": (4, 128, 0.0)}
"""The rows to search on, the rows to hold out, and the margin."""


def ladder(folder: Path, backend: str) -> np.ndarray:
    """The error by policy and row. The last policy is fp32, and the earlier count as faster."""
    path, data = folder / "model.onnx", [*itertools.chain(*(batches(folder / f) for f in FILES))]
    with Session(backend, Settings()) as session:
        problem = prepare(
            path, load_model(path), Budget.parse(1), data=data, reference=None, profile={}
        )
        session.take(problem)
        products = [layer.node.name for layer in problem.layers.active if layer.is_product]
        options, found = Options(profile=problem.profile), []
        for start in np.linspace(0, len(products), RUNGS, dtype=int):
            narrow = dict.fromkeys(products[start:], "fp16")
            policy = Policy(default="fp32", layers=narrow, options=options)
            built = session.run(tasks.build, policy, session.scratch.path / "rung")
            found += session.run(stock.item_errors, built, [range(len(data))])
    return np.array(found)


def resampled(
    errors: np.ndarray, rng: np.random.Generator, seen: int, unseen: int, margin: float | None
) -> tuple[float, float, bool]:
    """The winner's true share over the budget, its stated bound, and whether it rounds at all."""
    rung = rng.choice(np.flatnonzero(np.isfinite(errors[:-1]).all(axis=1)))
    limit = np.quantile(errors[rung], rng.uniform(0.9, 1)) * rng.uniform(1, 3)
    searched, held_out = (rng.choice(errors, size, axis=1) for size in (seen, unseen))
    checks = (Check("y", "y", limit),)
    problem: Any = SimpleNamespace(
        checks=checks,
        budget=Budget.parse(limit),
        floating=[True],
        items=Items(rows=True, counted={0: range(seen)}, searched=[0]),
    )
    setting = Setting(problem, None, None, margin)
    candidates = [_candidate(index, rows) for index, rows in enumerate(searched)]
    history = History(tuple(each.trial for each in candidates))
    while True:
        acceptance = Acceptance(setting, history, candidates)
        finalist = next(filter(acceptance.accepts, candidates)).trial
        worst = max(searched[finalist.number].max(), held_out[finalist.number].max())
        if worst <= acceptance.aim * limit:
            break
        history = history.plus(Rejected(finalist.model_copy(update={"errors": {"y": worst}})))
    steps = [steps_over(each, checks, acceptance.aim) for each in history.rejected.values()]
    share = np.mean(~(errors[finalist.number] <= limit))
    return share, upper_bound(0, unseen, chance_left(steps)), finalist.number < len(errors) - 1


def _candidate(index: int, errors: np.ndarray) -> Observed:
    policy = Policy(default="fp32", layers={str(index): "fp16"})
    found = {"errors": {"y": errors.max()}, "tails": {"y": largest(errors)}, "cost": 1 + index}
    trial = Trial(policy=policy, origin=Origin.SAMPLED, label="", number=index, **found)
    return Observed(trial, Point((), policy.options), True, None, False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*", default=["minilm", "resnet18", "distilbert"])
    parser.add_argument("--backend", default="simulate")
    given = parser.parse_args()
    print("| Model | Way | Bound holds | Mean bound | Rows over | Not fp32 |\n|" + "---|" * 6)
    for name in given.names:
        errors = ladder(given.models / name, given.backend)
        for label, way in WAYS.items():
            rng = np.random.default_rng(0)
            draws = [resampled(errors, rng, *way) for _ in range(RESAMPLINGS)]
            shares, bounds, rounds = np.transpose(draws)
            means = f"{bounds.mean():.1%} | {shares.mean():.2%} | {rounds.mean():.0%}"
            print(f"| {name} | {label} | {np.mean(shares <= bounds):.1%} | {means} |", flush=True)


if __name__ == "__main__":
    main()
