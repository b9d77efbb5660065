"""What the trials so far say: which are trustworthy, which is best, and what to try next."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from autotune.policy import Policy
from autotune.search import faults
from autotune.search.cost import Costs
from autotune.search.error_model import ErrorModel
from autotune.search.problem import Problem
from autotune.search.propose import Proposer, Situation
from autotune.search.records import Record
from autotune.search.sensitivity import Sensitivity
from autotune.search.space import CHOICES, STOCK, Point, Space, as_array
from autotune.search.time_model import TimeModel

DEFAULT_MARGIN = 0.4

_MOST_LUCK = 1.15


class Beliefs:
    """The default margin spares a stock policy, which nothing picked for a lucky error, and so
    also whatever is as accurate as the fastest stock policy within the budget.
    """

    def __init__(
        self, space: Space, sensitivity: Sensitivity, problem: Problem, margin: float | None
    ) -> None:
        self.space, self.sensitivity, self.checks = space, sensitivity, problem.checks
        costs = Costs(space, sensitivity)
        self.times = TimeModel(space, costs)
        self.errors = ErrorModel(space, costs, sensitivity, problem)
        self._asked_aim = 1 - (DEFAULT_MARGIN if margin is None else margin)
        self._stock_use = 0.0
        self.ceiling = 1.0
        """A limit on the aim, lowered when a finalist misses the budget itself."""
        self._spare_stock = margin is None
        self._by_largest = problem.budget.metric_name in ("abs", "rel")
        if self._by_largest and self._asked_aim < 1:
            self.errors.most_luck = math.log(_MOST_LUCK)
        self.overruled: dict[str, Record] = {}
        """Finalists that failed confirmation, with what it found."""
        self._screened: dict[str, float] = {}
        self._hardness: list[float] = []
        self.barriers: tuple[str, ...] = ()
        self.miscompiled = np.zeros_like(space.allowed)
        self.dropped: faults.Dropped = {}
        self.trials: list[faults.Trial] = []
        self._known: dict[str, tuple[Point, bool]] = {}
        self._fitted: object = None

    @property
    def aim(self) -> float:
        """The share of the budget that a candidate may use on the search's own samples."""
        hardness = statistics.geometric_mean(self._hardness or [1.0])
        return min(self.ceiling, max(self._asked_aim / hardness, self._stock_use))

    def needs_screening(self, record: Record) -> bool:
        """Whether it has yet to show that it keeps the margin on the held-out samples too."""
        return self.meets_aim(record) and not (self._spared(record) or record.key in self._screened)

    def screen(self, record: Record, held_out_use: float) -> None:
        """What the held-out samples add to one candidate's error is expected of the others too."""
        own = record.used(self.checks)
        self._screened[record.key] = whole = max(own, held_out_use)
        if own > 0 and math.isfinite(whole):
            self._hardness.append(whole / own)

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
        stock = [r for r in self.candidates() if r.label in STOCK and r.used(self.checks) <= 1]
        fastest = min(stock, key=lambda record: record.cost or 0, default=None)
        self._stock_use = fastest.used(self.checks) if fastest and self._spare_stock else 0.0

    def point(self, record: Record) -> Point:
        return self._known[record.key][0]

    def candidates(self) -> list[Record]:
        """What keeps to the constraints and uses nothing that has proved unstable."""
        return [r for _, r in self.trials if r.sound and self._known[r.key][1]]

    def passing(self) -> list[Record]:
        """Best first: those that meet the aim by speed, then those only within budget by error."""
        within = [
            record
            for record in self.candidates()
            if record.used(self.checks) <= 1 and record.key not in self.overruled
        ]

        def rank(record: Record) -> tuple[int, float]:
            if self.meets_aim(record):
                return 0, (record.cost or 0) * record.handicap
            return 1, self._screened.get(record.key, record.used(self.checks))

        return sorted(within, key=rank)

    def meets_aim(self, record: Record) -> bool:
        used = record.used(self.checks)
        if record.key in self._screened and not self._spared(record):
            return self._screened[record.key] <= self._asked_aim and used <= self.ceiling
        return used <= self.aim or self._spared(record)

    def _spared(self, record: Record) -> bool:
        used = record.used(self.checks)
        if record.label == "saved policy" or (self._spare_stock and record.label in STOCK):
            return used <= 1
        return 0 < used <= min(self._stock_use, self.ceiling)

    def best(self) -> Record | None:
        return next((record for record in self.passing()[:1] if self.meets_aim(record)), None)

    def is_wrong(self, record: Record) -> bool:
        return faults.is_wrong(self.errors, self.point(record), record)

    def should_pass(self, point: Point) -> bool:
        """Whether rounding alone would leave `point` within the aim."""
        self._fit()
        rng = np.random.default_rng(0)
        self.errors.draw(0, rng)
        return bool(self.errors.excess(as_array([point]), point.options.tf32, rng)[0, 0] <= 0.3)

    def propose(
        self, running: Sequence[Policy], is_new: Callable[[Point], bool], seed: int
    ) -> tuple[str, Point] | None:
        self._fit()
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

    def _worse(self, record: Record) -> Record:
        return self.overruled.get(record.key, record)

    def _fit(self) -> None:
        state = len(self.trials), len(self.overruled), self.aim
        if state != self._fitted:
            self._fitted = state
            ran = [(p, r) for p, r in self.trials if r.failure is None]
            self.times.fit(ran)
            self.errors.fit([(p, r) for p, r in ran if r.sound and not self.is_wrong(r)], self.aim)

    def typical_use(self, record: Record) -> float:
        """The share of the budget that an engine with this RMS usually takes.

        A largest error is partly luck, which does not carry over to other inputs.
        """
        uses = [0.0]
        for check, smooth in zip(self.checks, self.errors.smooth, strict=True):
            own = record.rms.get(check.label)
            if not (self._by_largest and smooth and own and check.limit):
                continue
            pairs = [(r.errors.get(check.label), r.rms.get(check.label)) for r in self.candidates()]
            crests = [e / rms for e, rms in pairs if e and rms and 0.5 < rms / own < 2]
            uses.append(own * statistics.median(crests or [0.0]) / check.limit)
        return max(uses)
