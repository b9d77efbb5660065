"""Searches on the replay back end, with the rivals that they are judged against."""

from __future__ import annotations

import itertools
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from replay import Replay, true_ms
from zoo import Case

import autotune
from autotune.cpu.session import CpuModel
from autotune.ir.layers import Layers
from autotune.ir.load import load_model
from autotune.precision.constraints import Constraints, first_groups
from autotune.precision.write import write_graph
from autotune.runtimes.base import Built, RuntimeSettings
from autotune.search.space import Point, Space
from autotune.spec.policy import Options, Policy, policy_key


class Cell:
    """One model on one replayed runtime. The budget is `share` of fp16's error."""

    def __init__(
        self, case: Case, replay: Replay, share: float, precisions: tuple[str, ...] | None = None
    ) -> None:
        self.case, self.replay, self.precisions = case, replay, precisions
        self.data = case.samples(4, replay.seed)
        layers, limits = Layers(load_model(case.model)), Constraints({}, precisions)
        self._expected = [CpuModel(layers.model)(sample)["y"] for sample in self.data]
        self._backend = replay(RuntimeSettings())
        groups, can = first_groups(layers, limits), self._backend.capabilities()
        self.space = Space(layers, groups, limits, can, Options())
        self.budget = share * self.evaluate(Policy(default="fp16", options=Options(tf32=True)))[1]

    def evaluate(self, policy: Policy) -> tuple[float, float]:
        """The latency without noise, and the largest error."""
        with tempfile.TemporaryDirectory() as folder:
            built = self._build(policy, Path(folder))
            return true_ms(built), self._error(built)

    def tune(self, **options: Any) -> tuple[float, autotune.Result]:
        given = {"data": self.data, "precisions": self.precisions, "seed": self.replay.seed}
        result = autotune.tune(
            self.case.model, self.budget, backend=self.replay, **given, **options
        )
        return self.evaluate(result.policy)[0], result

    def plain_tpe(self, builds: int) -> float:
        """Return the latency that Optuna's TPE reaches with as many builds, and no margin."""
        try:
            return self.tune(sampler="tpe", trials=builds, margin=0)[0]
        except autotune.BudgetNotMet:
            return math.inf

    def exhaustive(self) -> float:
        """Return the least latency of all the policies that are within the budget."""
        space = self.space
        every = itertools.product(*(np.flatnonzero(row).tolist() for row in space.allowed))
        points = (Point(choices, Options(tf32=tf32)) for choices in every for tf32 in (False, True))
        policies = {policy_key(policy): policy for policy in map(space.policy, points)}
        with tempfile.TemporaryDirectory() as folder:
            builds = (self._build(p, Path(tempfile.mkdtemp(dir=folder))) for p in policies.values())
            fastest_first = sorted(builds, key=true_ms)
            return true_ms(next(b for b in fastest_first if self._error(b) <= self.budget))

    def _build(self, policy: Policy, folder: Path) -> Built:
        weak = self.space.capabilities.weakly_typed
        model = write_graph(self.space.layers, policy, weakly_typed=weak).model
        return self._backend.build(model, folder, policy.options, self.data)

    def _error(self, built: Built) -> float:
        with self._backend.load(built.engine, built.options) as runner:
            pairs = zip(self.data, self._expected, strict=True)
            return max(float(abs(runner.run(x)["y"] - y).max()) for x, y in pairs)
