"""Whether a candidate leaves enough of the budget for inputs that it has not seen."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from autotune.evaluate.holdout.bound import steps_over
from autotune.search.history import History, Origin, Trial
from autotune.search.setup import Observed, Setup
from autotune.search.tail import default_risk, quantile, shrunk_index, shrunk_level, tail_index
from autotune.spec.tensors import Array

_STANDARD_ERRORS = 2
_MANY_ITEMS, _ALWAYS_ENOUGH = 32, 0.5
"""With that many items, a candidate within that share of the budget is accepted by default."""
_ABOUT_AS_ACCURATE = 1.1
_FOR_ACCURACY = Origin.MOST_ACCURATE, Origin.RETEST


class Acceptance:
    """This decides which candidates may become finalists.

    A candidate's utilisation is the error that is predicted for other items, as a share of the
    limit. The candidate is accepted if that is under a ceiling, which is 1 at first and falls when
    a finalist misses in confirmation.

    A margin or a risk that the user gave is taken literally. Without them, half of the budget is
    always room enough where there are many items, and a stock policy need only meet the budget. If
    the fastest stock policy, or the most accurate policy, is then faster than every accepted
    candidate, it is the benchmark: any mix that is about as accurate is accepted too.
    """

    def __init__(self, setup: Setup, history: History, candidates: Sequence[Observed]) -> None:
        self._setup, self._history, self._checks = setup, history, setup.problem.checks
        self._items = max(setup.problem.items.searched_count, 1)
        self._has_default_aim = setup.margin is None and setup.risk is None
        self.aim = 1 - (setup.margin or 0)
        """The share of the budget that the held-out samples may take."""
        self.risk = (setup.risk or default_risk(self._items)) if setup.margin is None else None
        """The share of other items that may exceed the budget. A margin takes its place."""
        self._tail_indices = self._common_tail_indices(candidates)
        self._levels = self._levels_by_rms(candidates)
        self._predicted = {c: self._predicted_utilisation(c.trial) for c in candidates}
        highest = self._ceiling_after_misses()
        self._ceiling = np.full(len(self._checks), min(highest, 1.0))
        has_many = self._items + setup.problem.items.unseen_count >= _MANY_ITEMS
        self._safe_share = _ALWAYS_ENOUGH if has_many and self._has_default_aim else 0.0
        self._enough = np.full(len(self._checks), self._safe_share)
        """By check, a share of the limit that is accepted whatever the tail predicts."""
        if self._has_default_aim and (benchmark := self._benchmark()):
            shares = np.array(benchmark.trial.shares(self._checks))
            alike = _ABOUT_AS_ACCURATE * self._predicted[benchmark]
            self._ceiling = np.minimum(np.maximum(alike, 1.0), highest)
            self._enough = np.maximum(self._enough, _ABOUT_AS_ACCURATE * shares)

    def utilisation(self, candidate: Observed) -> Array:
        """Return, by check, its error over the error that would just be accepted."""
        known, shares = self._predicted.get(candidate), candidate.trial.shares(self._checks)
        predicted = self._predicted_utilisation(candidate.trial) if known is None else known
        with np.errstate(divide="ignore", invalid="ignore"):
            utilisation = np.fmin(predicted / self._ceiling, shares / self._enough)
        return np.asarray(np.maximum(utilisation, shares))

    def accepts(self, candidate: Observed) -> bool:
        return self._may_win(candidate) and (
            self.is_exempt(candidate) or bool(self.utilisation(candidate).max() <= 1)
        )

    def keeps_aim(self, candidate: Observed) -> bool:
        """Return whether it would be accepted whatever the other trials had shown."""
        if not self._may_win(candidate):
            return False
        shares = np.array(candidate.trial.shares(self._checks))
        return bool(((self._predicted[candidate] <= 1) | (shares <= self._safe_share)).all())

    def is_exempt(self, candidate: Observed) -> bool:
        """Return whether it need only meet the budget, with no room to spare."""
        saved = candidate.trial.policy == self._setup.saved
        return saved or (self._has_default_aim and candidate.stock is not None)

    def overflows(self, candidate: Observed) -> bool:
        """Return whether a value leaves its range, once an overflow has cost a finalist its win."""
        setup = self._setup
        if not setup.overflowing or candidate.trial.policy == setup.saved:
            return False
        return bool(np.isinf(setup.prior.rms(candidate.point, tf32=True)).any())

    def _common_tail_indices(self, candidates: Sequence[Observed]) -> list[float]:
        """Return, by check, the index of the tail that the candidates' errors have in common."""
        trials = [candidate.trial for candidate in candidates if candidate.good]
        return [tail_index([t.tails.get(c.label, ()) for t in trials]) for c in self._checks]

    def _levels_by_rms(self, candidates: Sequence[Observed]) -> list[dict[float, float]]:
        """Return, by check, the error at the risk that each candidate's own tail predicts.

        The keys are the RMS errors, so policies that build the same arithmetic count once.
        """
        levels: list[dict[float, float]] = [{} for _ in self._checks]
        for trial in (candidate.trial for candidate in candidates if not candidate.miscompiled):
            for index, check in enumerate(self._checks):
                if (
                    self.risk
                    and trial.tails.get(check.label)
                    and (rms := trial.rms.get(check.label))
                ):
                    levels[index][rms] = self._own_level(trial, index, self.risk)
        return levels

    def _own_level(self, trial: Trial, index: int, risk: float) -> float:
        label = self._checks[index].label
        tail = trial.tails.get(label) or [trial.errors[label] or 0.0]
        return quantile(tail, self._items, shrunk_index(tail, self._tail_indices[index]), risk)

    def _predicted_utilisation(self, trial: Trial) -> Array:
        """Return, by check, the error that the aim must hold for, as a share of the limit."""
        shares = np.array(trial.shares(self._checks))
        if self.risk is None:
            return np.asarray(shares / self.aim)
        for index, share in enumerate(shares):
            if 0 < share < math.inf:
                shares[index] = self._share_at_risk(trial, index, share, self.risk)
        return shares

    def _share_at_risk(self, trial: Trial, index: int, share: float, risk: float) -> float:
        """Return the share of one limit that other items exceed only with the chance `risk`."""
        problem, check = self._setup.problem, self._checks[index]
        error = share * check.limit
        if check.steering and trial.task:
            return max([error, *(trial.task.interval or ())]) / check.limit
        if check.metric.pooled:  # A rate has a standard error and no tail.
            return share * (1 + _STANDARD_ERRORS / math.sqrt(error * problem.row_counts[index]))
        if not problem.floating[index]:
            return share
        level, rms = self._own_level(trial, index, risk), trial.rms.get(check.label)
        if rms and check.metric.power:
            level = shrunk_level(level, rms, self._levels[index], check.metric.power)
        return level / check.limit

    def _ceiling_after_misses(self) -> float:
        """Return the highest utilisation that may be accepted after misses in confirmation.

        It is lowered by a little less than each miss, since part of a miss is chance.
        """
        ceilings = (
            utilisation.max() / 2 ** (max(steps - 1, 0.5) / 2) or 1e-3
            for candidate, utilisation in self._predicted.items()
            if (miss := self._history.misses.get(candidate.trial.key))
            and (steps := steps_over(miss, self._checks, self.aim))
        )
        return min(ceilings, default=math.inf)

    def _benchmark(self) -> Observed | None:
        """Return the stock or most accurate policy, if no faster candidate is accepted."""
        passing = list(filter(self._may_win, self._predicted))
        benchmarks = [
            candidate for candidate in passing if candidate.stock and self._history.relaxed
        ]
        if any(candidate.trial.origin is Origin.MOST_ACCURATE for candidate in passing):
            raised = (c for c in passing if c.trial.origin in _FOR_ACCURACY)
            benchmarks.append(min(raised, key=lambda c: self._predicted[c].max()))
        benchmark = min(benchmarks, key=lambda candidate: candidate.score, default=None)
        faster = (
            candidate for candidate in passing if benchmark and candidate.score < benchmark.score
        )
        return None if any(map(self.accepts, faster)) else benchmark

    def _may_win(self, candidate: Observed) -> bool:
        trial = candidate.trial
        within_budget = trial.key not in self._history.rejected and trial.used(self._checks) <= 1
        return within_budget and not self.overflows(candidate)
