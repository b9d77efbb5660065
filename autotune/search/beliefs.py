"""What the trials so far say: which are trustworthy, which is best, and what to try next."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import cast

import numpy as np
from threadpoolctl import ThreadpoolController

from autotune.measure.problem import Problem
from autotune.policy import Policy
from autotune.search import faults
from autotune.search.cost import Costs
from autotune.search.error_model import ErrorModel
from autotune.search.margin import Margin
from autotune.search.propose import Proposer, Situation
from autotune.search.records import Record
from autotune.search.space import CHOICES, Point, Space, as_array
from autotune.search.time_model import TimeModel
from autotune.sensitivity.result import Sensitivity

_MOST_LUCK = 1.15
_FAR_LESS = 10.0


class Beliefs:
    def __init__(
        self, space: Space, sensitivity: Sensitivity, problem: Problem, margin: float | None
    ) -> None:
        self.space, self.sensitivity, self.checks = space, sensitivity, problem.checks
        costs = Costs(space, sensitivity)
        self.times = TimeModel(space, costs)
        self.errors = ErrorModel(space, costs, sensitivity, problem)
        self.margin = Margin(problem, margin, self._tail)
        if problem.budget.by_largest and margin != 0:
            self.errors.most_luck = math.log(_MOST_LUCK)
        self.overruled: dict[str, Record] = {}
        """Finalists that failed confirmation, with what it found."""
        self.barriers: tuple[str, ...] = ()
        self.miscompiled = np.zeros_like(space.allowed)
        self.dropped: faults.Dropped = {}
        self.trials: list[faults.Trial] = []
        self._known: dict[str, tuple[Point, bool]] = {}
        self._passing: list[Record] = []
        self._fitted: object = None
        self._threads = ThreadpoolController()

    def update(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.key not in self._known:
                policy = record.policy
                self._known[record.key] = self.space.point(policy), self.space.permits(policy)
        self.trials = [(self._known[r.key][0], self._worse(r)) for r in records]
        meaning = faults.tf32_meaning(self.errors, self.trials)
        self.times.tf32_means = self.errors.tf32_means = meaning
        self.dropped = faults.dropped_choices(self.errors, self.trials)
        self.trials = [
            (p, faults.distrusted(self.space, self.dropped, p, r)) for p, r in self.trials
        ]
        self.margin.update(self.candidates())
        self._passing = self._rank()

    def point(self, record: Record) -> Point:
        return self._known[record.key][0]

    def candidates(self) -> list[Record]:
        """What keeps to the constraints and uses nothing that has proved unstable."""
        return [r for _, r in self.trials if r.sound and self._known[r.key][1]]

    def passing(self) -> list[Record]:
        """Best first: those that meet the aim by speed, then those only within budget by error."""
        return self._passing

    def best(self) -> Record | None:
        return next(filter(self.margin.is_met, self._passing[:1]), None)

    def is_wrong(self, record: Record) -> bool:
        return faults.is_wrong(self.errors, self.point(record), record)

    def should_pass(self, point: Point) -> bool:
        """Whether rounding alone would leave `point` within the aim."""
        rng = np.random.default_rng(0)
        with self._one_thread():
            self._fit()
            self.errors.draw(0, rng)
            return bool(self.errors.excess(as_array([point]), point.options.tf32, rng)[0, 0] <= 0.3)

    def is_outclassed(self, record: Record) -> bool:
        """Whether some candidate without a fault rounds far less in every check."""
        errors = self.errors

        def rounding(each: Record) -> np.ndarray:
            return errors.prior_rms(self.point(each), errors.tf32_means[each.policy.options.tf32])

        own, right = rounding(record), (r for r in self.candidates() if not self.is_wrong(r))
        return any((_FAR_LESS * rounding(r) < own).all() for r in right)

    def propose(
        self, running: Sequence[Policy], is_new: Callable[[Point], bool], seed: int
    ) -> tuple[str, Point] | None:
        best = self.best()
        means = self.errors.tf32_means
        now = Situation(
            [(point, record) for point, record in self.trials if record.failure is None],
            self.point(best) if best else None,
            [self.space.point(policy) for policy in running],
            self.allowed(),
            means[True] != means[False],
            self.barriers,
        )
        rng = np.random.default_rng([seed, len(self.trials), len(running)])
        with self._one_thread():
            self._fit()
            return Proposer(self.space, self.times, self.errors).propose(now, is_new, rng)

    def allowed(self) -> np.ndarray:
        """By group and choice. Each restriction gives way where it would leave a group nothing."""
        allowed = self.space.allowed
        needless_bf16 = np.zeros_like(allowed)
        fp16, bf16 = CHOICES.index("fp16"), CHOICES.index("bf16")
        needless_bf16[:, bf16] = allowed[:, fp16] & self.errors.usable[:, fp16]
        best = self.best()
        clashing = faults.clashing(self.space, self.trials, self.point(best) if best else None)
        dropped = faults.dropped_mask(self.space, [*self.dropped, *clashing])
        for mask in (~self.errors.usable, dropped, self.miscompiled, needless_bf16):
            narrower = allowed & ~mask
            allowed = np.where(narrower.any(axis=1, keepdims=True), narrower, allowed)
        return allowed

    def _one_thread(self) -> AbstractContextManager[object]:
        """While builds keep the cores busy, BLAS threads spend minutes waiting for each other."""
        return cast(AbstractContextManager[object], self._threads.limit(limits=1, user_api="blas"))

    def _tail(self, record: Record) -> np.ndarray:
        return self.errors.tail(self.point(record))

    def _worse(self, record: Record) -> Record:
        return self.overruled.get(record.key, record)

    def _rank(self) -> list[Record]:
        margin = self.margin

        def rank(record: Record) -> tuple[int, float]:
            if margin.is_met(record):
                return 0, (record.cost or 0) * record.handicap
            return 1, float(margin.expected(record).max())

        fit = [r for r in self.candidates() if r.key not in self.overruled]
        return sorted((r for r in fit if margin.uses(r).max() <= 1), key=rank)

    def _fit(self) -> None:
        margin = self.margin
        counts = len(self.trials), len(self.overruled), len(margin.held_out)
        state = counts, margin.ceiling, margin.peer
        if state != self._fitted:
            self._fitted = state
            ran = [(p, r) for p, r in self.trials if r.failure is None]
            self.times.fit(ran)
            right = [(p, r) for p, r in ran if r.sound and not self.is_wrong(r)]
            self.errors.fit(right, margin.strain)
