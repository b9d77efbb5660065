"""Whether a candidate leaves enough of the budget for inputs that it has not seen.

The rest of the search knows only `Acceptance`, and gets one from `acceptance_for`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from autotune.compare import select
from autotune.metrics import scale_of
from autotune.search.history import History, Trial
from autotune.search.setting import Observed, Setting
from autotune.tensors import Array

_AIM_OF_OTHER_METRICS = 0.6
_LOWEST_AIM, _HIGHEST_AIM = 0.3, 0.7
_SHORT_TAIL = 7.0  # the largest of many normal errors, over their RMS
_AS_ACCURATE = 1.1  # times a stock policy's errors
_THIN = 1.25  # times the aim
_MOST_LUCK = 1.15


class Acceptance(Protocol):
    most_luck: float
    """The log of the factor by which a low largest error may help a candidate."""

    def load(self, candidate: Observed) -> Array:
        """By check, its error over the error that would just be accepted."""

    def accepts(self, candidate: Observed) -> bool: ...

    def is_risky(self, candidate: Observed) -> bool:
        """Whether other inputs may well exceed the budget, since the error's tail is long."""


def acceptance_for(
    setting: Setting, history: History, candidates: Sequence[Observed]
) -> Acceptance:
    return Margin(setting, history, candidates)


def default_aim(crest_factor: float) -> float:
    """The share of the budget to aim at, given the ratio of the largest error to the RMS."""
    return max(_HIGHEST_AIM * (max(crest_factor, _SHORT_TAIL) / _SHORT_TAIL) ** -0.2, _LOWEST_AIM)


class Margin:
    """A margin that the user gives is taken literally. The default has these rules:

    - A largest error is partly luck, so a candidate is judged halfway between its own and what
      engines with its RMS error usually have.
    - The higher the crest factor, the fewer values that error rests on, and the lower the aim.
    - If the held-out samples were harder for the finalists, that counts against the others too.
    - A stock policy need only meet the budget, since nothing picked it for a lucky error.
    - Whatever is as accurate as the fastest such policy is accepted, if that policy has the margin
      itself, or else once the search for the full margin is over.
    - A finalist that misses in confirmation lowers the aim below its own error.

    Arrays are by check. An RMS error is weighted by the candidate's `tail`.
    """

    def __init__(self, setting: Setting, history: History, candidates: Sequence[Observed]) -> None:
        problem, metric = setting.problem, setting.problem.budget.metric
        self._checks, self._asked, self._saved = problem.checks, setting.margin, setting.saved
        self.most_luck = (
            math.log(_MOST_LUCK) if metric.by_largest and self._asked != 0 else math.inf
        )
        self._by_largest = problem.smooth & (self._asked is None and metric.by_largest)
        validated = [each for each in candidates if each.validated]
        self._search_errors = self._errors(candidates, validated=False)
        self._validation_errors = self._errors(validated, validated=True)

        self._crest_factors: dict[int, float] = {}
        for c in np.flatnonzero(self._by_largest).tolist():
            check = self._checks[c]
            reference = select(check, problem.expected[0][check.output])
            unit = check.limit * (scale_of(reference) if metric.relative else 1)
            if ratio := _usual_ratio(self._search_errors[..., c], 0, math.inf):
                self._crest_factors[c] = ratio * unit

        with np.errstate(divide="ignore", invalid="ignore"):
            rises = [np.log(self._expected(c) / self._expected(c, False)) for c in validated]
        self._hardness = np.exp(
            np.nan_to_num(rises or [np.zeros(1)], posinf=0, neginf=0).mean(axis=0)
        )

        misses = [found for found in history.rejected.values() if found.sound and not found.fault]
        ratios = (history.trials[m.key].used(self._checks) / m.used(self._checks) for m in misses)
        self._ceiling = min((0.95 * ratio or 1e-3 for ratio in ratios), default=1.0)

        self._yardstick: Observed | None = None  # choosing it needs the other rules
        self._yardstick = self._choose_yardstick(candidates, history.relaxed)

    def load(self, candidate: Observed) -> Array:
        load = self._expected(candidate) / self._aims(candidate)
        load *= 1 if candidate.validated else self._hardness
        if self._yardstick is not None:
            load = np.fmin(load, self._against(self._yardstick, candidate))
        searched = np.array(candidate.trial.shares(self._checks)) / max(self._ceiling, 1e-12)
        floor = [self._shares(candidate), *[searched] * (self._ceiling < 1)]
        return np.asarray(np.max([load, *floor], axis=0))

    def accepts(self, candidate: Observed) -> bool:
        exempt = candidate.trial.policy == self._saved or (self._asked is None and candidate.stock)
        return bool((self._shares(candidate) if exempt else self.load(candidate)).max() <= 1)

    def is_risky(self, candidate: Observed) -> bool:
        aims = self._aims(candidate)
        thin = self._expected(candidate) > _THIN * aims
        return bool((self._by_largest & (aims < 0.5) & thin).any())

    def _shares(self, candidate: Observed) -> Array:
        return np.array((candidate.validated or candidate.trial).shares(self._checks))

    def _aims(self, candidate: Observed) -> Array:
        flat = _AIM_OF_OTHER_METRICS if self._asked is None else 1 - self._asked
        aims = np.full(len(self._checks), flat, float)
        for c, crest_factor in self._crest_factors.items():
            aims[c] = default_aim(crest_factor * candidate.tail[c])
        return aims

    def _expected(self, candidate: Observed, validated: bool = True) -> Array:
        """The shares of the budget that it can be expected to take on other inputs like these.

        One finalist of several can be lucky on the held-out samples too, so the others count.
        """
        shares, rms = self._errors([candidate], validated)[:, 0]
        evidence = [self._search_errors]
        evidence += [self._validation_errors] if validated and candidate.validated else []
        for c in np.flatnonzero(self._by_largest).tolist():
            if ratio := max(_usual_ratio(e[..., c], rms[c] / 2, rms[c] * 2) for e in evidence):
                shares[c] = math.sqrt(shares[c] * rms[c] * ratio)
        return np.asarray(shares)

    def _against(self, stock: Observed, candidate: Observed) -> Array:
        """The weights in an RMS error are a prediction, so the largest error must bear it out."""
        with np.errstate(divide="ignore", invalid="ignore"):
            error = self._expected(candidate, False) / self._expected(stock, False)
            rms = np.divide(*self._errors([candidate, stock], validated=False)[1])
        return np.where(self._by_largest, np.maximum(error, rms) / _AS_ACCURATE, error)

    def _choose_yardstick(self, candidates: Sequence[Observed], relaxed: bool) -> Observed | None:
        """The stock policy whose accuracy is enough, if there is one."""
        passing = (each for each in candidates if each.stock and self._shares(each).max() <= 1)
        stock = min(passing, key=lambda each: each.score, default=None)
        if stock is None or self._asked is not None:
            return None
        beaten = (each.score < stock.score and self.accepts(each) for each in candidates)
        return stock if self.load(stock).max() <= 1 or (relaxed and not any(beaten)) else None

    def _errors(self, candidates: Sequence[Observed], validated: bool) -> Array:
        """Shares of the budget and RMS errors, each by candidate and check."""
        table = np.zeros((2, len(candidates), len(self._checks)))
        for row, each in enumerate(candidates):
            found: Trial = (validated and each.validated) or each.trial
            table[:, row] = found.shares(self._checks), each.tail * found.rms_errors(self._checks)
        return table


def _usual_ratio(errors: Array, low: float, high: float) -> float:
    """Share of the budget over RMS, where the RMS is between two bounds. Zero if it nowhere is."""
    shares, rms = errors
    wanted = (low < rms) & (rms < high) & (shares > 0) & np.isfinite(shares)
    return float(np.median(shares[wanted] / rms[wanted])) if wanted.any() else 0.0
