"""Judge the search on the replay back end, against plain TPE and against itself without a rule.

    python benchmarks/searches.py [--seeds N] [--variants NAME ...]

Each generated model of zoo.py is tuned at a half and a quarter of its fp16 error, on the replayed
runtimes in turn. A variant is paired with the full search on the same cell, and ± is a standard
error. Plain TPE gets the same space and number of builds. Both then have no margin.
"""

from __future__ import annotations

import argparse
import itertools
import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, get_args
from unittest.mock import patch

import numpy as np
import optuna
from latency import Runtime
from replay import Replay, true_ms
from zoo import ZOO, Case

import autotune
from autotune.api import build_limit
from autotune.backends.base import Settings
from autotune.graph.cpu import CpuModel
from autotune.graph.layers import Layers
from autotune.graph.load import load_model
from autotune.policy import Options, Policy, policy_key
from autotune.precision.constraints import Constraints, first_groups
from autotune.precision.rewrite import rewrite
from autotune.search import acquisition
from autotune.search.models import error
from autotune.search.space import Point, Space

ABLATIONS: dict[str, AbstractContextManager[Any]] = {
    "no local search": patch.object(acquisition, "NEIGHBOURS", 0),
    "no impatience": patch.object(acquisition, "IMPATIENCE", 1),
    "up to 40 builds": patch.object(build_limit, "ENOUGH", 40),
    "independent luck": patch.object(error, "SHARED_LUCK", 0),
}
TPE = "plain TPE"


class Cell:
    """One model on one replayed runtime. The budget is `share` of fp16's error."""

    def __init__(
        self, case: Case, replay: Replay, share: float, precisions: tuple[str, ...] | None = None
    ) -> None:
        self.case, self.replay, self.precisions = case, replay, precisions
        self.data = case.samples(4, replay.seed)
        layers, limits = Layers(load_model(case.model)), Constraints({}, precisions)
        self._expected = [CpuModel(layers.model)(sample)["y"] for sample in self.data]
        self._backend = replay("auto", Settings())
        groups, can = first_groups(layers, limits), self._backend.capabilities()
        self.space = Space(layers, groups, limits, can, Options())
        self.budget = share * self.evaluate(Policy(default="fp16", options=Options(tf32=True)))[1]

    def evaluate(self, policy: Policy) -> tuple[float, float]:
        """The latency without noise, and the largest error."""
        weak = self.space.capabilities.weakly_typed
        model = rewrite(self.space.layers, policy, weakly_typed=weak).model
        with tempfile.TemporaryDirectory() as folder:
            built = self._backend.build(model, Path(folder), policy.options, self.data)
            with self._backend.load(built.engine, built.options) as runner:
                pairs = zip(self.data, self._expected, strict=True)
                return true_ms(built), max(
                    float(abs(runner.run(x)["y"] - y).max()) for x, y in pairs
                )

    def tune(self, **options: Any) -> tuple[float, autotune.Result]:
        given = {"data": self.data, "precisions": self.precisions, "seed": self.replay.seed}
        with patch.object(autotune.backends, "open_backend", self.replay):
            result = autotune.tune(self.case.model, self.budget, **given, **options)
        return self.evaluate(result.policy)[0], result

    def plain_tpe(self, builds: int) -> float:
        """Optuna's defaults, with the budget as a constraint. It too starts from fp16 and fp32."""
        space, built = self.space, {}
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=self.replay.seed))
        for name in ("fp16", "fp32"):
            choices = space.uniform(name, name).choices
            study.enqueue_trial({**{str(g): c for g, c in enumerate(choices)}, "tf32": False})
        while len(built) < builds and len(study.trials) < 20 * builds:  # it repeats itself
            trial = study.ask()
            rows = enumerate(space.allowed)
            choices = [
                trial.suggest_categorical(str(g), np.flatnonzero(r).tolist()) for g, r in rows
            ]
            tf32 = trial.suggest_categorical("tf32", [False, True])
            point = Point(tuple(choices), space.usual_options.model_copy(update={"tf32": tf32}))
            if (key := (point.choices, tf32)) not in built:
                built[key] = self.evaluate(space.policy(point))
            trial.set_constraint("error", min(built[key][1] / self.budget, 1e9) - 1)
            study.tell(trial, built[key][0])
        return min((ms for ms, found in built.values() if found <= self.budget), default=math.inf)

    def exhaustive(self) -> float:
        space = self.space
        every = itertools.product(*(np.flatnonzero(row).tolist() for row in space.allowed))
        points = (Point(choices, Options(tf32=tf32)) for choices in every for tf32 in (False, True))
        policies = {policy_key(policy): policy for policy in map(space.policy, points)}
        return min(
            ms for ms, found in map(self.evaluate, policies.values()) if found <= self.budget
        )


def cells(seeds: int) -> Iterator[Cell]:
    runtimes = get_args(Runtime)
    for seed, (m, make), s in itertools.product(range(seeds), enumerate(ZOO.values()), (0, 1)):
        case = make(seed)
        yield Cell(case, Replay(runtimes[(seed + m + s) % 3], case.scale, seed), 0.5 / (1 + s))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--variants", nargs="+", default=[TPE, *ABLATIONS], choices=[TPE, *ABLATIONS]
    )
    given = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    logging.disable(logging.WARNING)
    changes: dict[str, list[tuple[float, int]]] = {name: [] for name in given.variants}
    counts = []
    for cell in cells(given.seeds):
        full: tuple[float, autotune.Result] | None = None
        for name, found in changes.items():
            if name == TPE:
                ms, result = cell.tune(margin=0)
                found.append((math.log(cell.plain_tpe(result.trials) / ms), 0))
                continue
            full = full or cell.tune()
            with ABLATIONS[name]:
                ms, result = cell.tune()
            found.append((math.log(ms / full[0]), result.trials - full[1].trials))
        counts += [full[1].trials] if full else []
    if counts:
        few = sum(count <= 20 for count in counts)
        print(f"{np.mean(counts):.1f} builds on average, and at most 20 in {few} of {len(counts)}")
    print("| Variant | Cells | Latency | Builds |\n|---|---|---|---|")
    for name, found in changes.items():
        table = np.array([row for row in found if math.isfinite(row[0])]) * [100, 1]
        (ms, builds), errors = table.mean(axis=0), table.std(axis=0, ddof=1) / len(table) ** 0.5
        print(
            f"| {name} | {len(table)} of {len(found)} | {math.expm1(ms / 100):+.1%} ± "
            f"{errors[0]:.1f} | {builds:+.1f} ± {errors[1]:.1f} |"
        )


if __name__ == "__main__":
    main()
