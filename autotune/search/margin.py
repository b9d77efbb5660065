"""Whether a candidate leaves enough of the budget for inputs that it has not seen.

A largest error is partly luck, and a search that trusted it would select for luck. So by default
a candidate is judged halfway between its own error and what engines with its RMS error usually
have. The further the largest error stands out from the RMS, the fewer values it rests on, the less
it carries over to other inputs, and the lower the aim.

An RMS error here is weighted towards the groups that cause the largest error; see `tail`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from autotune.compare import scale_of, select
from autotune.measure.problem import Problem
from autotune.search.records import Record
from autotune.search.space import STOCK
from autotune.tensors import Array

_AIM_OF_OTHER_METRICS = 0.6
_LOWEST_AIM, _HIGHEST_AIM = 0.3, 0.7
_SHORT_TAIL = 7.0  # the largest of many normal errors, over their RMS
_AS_ACCURATE = 1.1  # times a stock policy's errors
_THIN = 1.25  # times the aim


def default_aim(crest: float) -> float:
    """The share of the budget to aim at, where the largest error is `crest` times the RMS."""
    return max(_HIGHEST_AIM * (max(crest, _SHORT_TAIL) / _SHORT_TAIL) ** -0.2, _LOWEST_AIM)


class Margin:
    """A margin that the user gives is taken literally. The default spares the fastest stock policy
    within the budget, which nothing picked for a lucky error. It spares whatever is as accurate
    too, if that policy has the margin itself, or else as a last resort.

    Arrays here are by check.
    """

    def __init__(
        self, problem: Problem, asked: float | None, tail: Callable[[Record], Array]
    ) -> None:
        self._checks, self._asked, self._tail = problem.checks, asked, tail
        metric = problem.budget.metric_name
        self._by_largest = problem.smooth & (asked is None and problem.budget.by_largest)
        self._units = np.ones(len(self._checks))
        for c in np.flatnonzero(self._by_largest) if metric == "rel" else ():
            check = self._checks[c]
            self._units[c] = scale_of(select(check, problem.expected[0][check.output]))
        self._crests: dict[int, float] = {}
        self.ceiling = 1.0
        """A limit on the share of the budget, lowered when a finalist misses in confirmation."""
        self.held_out: dict[str, Record] = {}
        """What the held-out samples showed of the candidates that were tried on them."""
        self.last_resort = False
        """The search for a candidate with the full margin is over."""
        self._searched = self._screened = self._readings([])
        self._hardness = np.ones(len(self._checks))
        self.peer: Record | None = None
        """A stock policy whose accuracy is enough."""

    def update(self, candidates: Sequence[Record]) -> None:
        tried = [r for r in candidates if r.key in self.held_out]
        self._searched = self._readings(candidates, searched=True)
        self._screened = self._readings(tried)
        for c in np.flatnonzero(self._by_largest).tolist():
            if ratio := _usual_ratio(self._searched[..., c], 0, math.inf):
                self._crests[c] = ratio * self._checks[c].limit * self._units[c]
        with np.errstate(divide="ignore", invalid="ignore"):
            rises = [np.log(self.expected(r) / self.expected(r, searched=True)) for r in tried]
        if rises:
            self._hardness = np.exp(np.nan_to_num(rises, posinf=0, neginf=0).mean(axis=0))
        self.peer = None
        if self._asked is None:
            self.peer = self._peer_among(candidates)

    def aims(self, record: Record) -> Array:
        """The shares of the budget that it may be expected to take."""
        flat = _AIM_OF_OTHER_METRICS if self._asked is None else 1 - self._asked
        aims, tail = np.full(len(self._checks), flat), self._tail(record)
        for c, crest in self._crests.items():
            aims[c] = default_aim(crest * tail[c])
        return aims

    def is_thin_for_its_tail(self, record: Record) -> bool:
        aims = self.aims(record)
        return bool(
            (self._by_largest & (aims < 0.5) & (self.expected(record) > _THIN * aims)).any()
        )

    def uses(self, record: Record) -> Array:
        """The shares of the budget that it took, on every sample that it has met."""
        found = self.held_out.get(record.key, record)
        return np.maximum(record.shares(self._checks), found.shares(self._checks))

    def expected(self, record: Record, *, searched: bool = False) -> Array:
        """The shares that it can be expected to take on other inputs like these.

        One finalist of several can be lucky on the held-out samples too, so the others count.
        """
        uses, rms = self._readings([record], searched)[:, 0]
        evidence = [self._searched]
        if not searched and record.key in self.held_out:
            evidence.append(self._screened)
        for c in np.flatnonzero(self._by_largest).tolist():
            if ratio := max(_usual_ratio(e[..., c], rms[c] / 2, rms[c] * 2) for e in evidence):
                uses[c] = math.sqrt(uses[c] * rms[c] * ratio)
        return np.asarray(uses)

    def strain(self, record: Record) -> Array:
        """One or less in every check meets the aim."""
        uses = self.uses(record)
        hardness = 1 if record.key in self.held_out else self._hardness
        strain = self.expected(record) * hardness / self.aims(record)
        if self.peer is not None:
            strain = np.fmin(strain, self._against(self.peer, record))
        searched = np.array(record.shares(self._checks))
        return np.asarray(np.max([strain, uses, searched / max(self.ceiling, 1e-12)], axis=0))

    def is_met(self, record: Record) -> bool:
        if record.label == "saved policy" or (self._asked is None and record.label in STOCK):
            return bool(self.uses(record).max() <= 1)
        return bool(self.strain(record).max() <= 1)

    def _against(self, stock: Record, record: Record) -> Array:
        """One or less is as accurate. The weights in an RMS error are a prediction, so the largest
        error must bear it out."""
        with np.errstate(divide="ignore", invalid="ignore"):
            error = self.expected(record, searched=True) / self.expected(stock, searched=True)
            rms = self._rms_of(record) / self._rms_of(stock)
        return np.where(self._by_largest, np.maximum(error, rms) / _AS_ACCURATE, error)

    def _peer_among(self, candidates: Sequence[Record]) -> Record | None:
        passing = [r for r in candidates if r.label in STOCK and self.uses(r).max() <= 1]
        stock = min(passing, key=lambda record: record.cost or 0, default=None)
        if stock is None or self.strain(stock).max() <= 1:
            return stock
        faster = (r for r in candidates if (r.cost or 0) * r.handicap < (stock.cost or 0))
        return stock if self.last_resort and not any(map(self.is_met, faster)) else None

    def _rms_of(self, record: Record) -> Array:
        return self._tail(record) * record.rms_errors(self._checks)

    def _readings(self, records: Sequence[Record], searched: bool = False) -> Array:
        """Shares of the budget and RMS errors, by record and check. Unless only the `searched`
        samples are asked for, a record's held-out samples count too."""
        table = np.zeros((2, len(records), len(self._checks)))
        for row, record in enumerate(records):
            table[:, row] = record.shares(self._checks), self._rms_of(record)
            if not searched and (found := self.held_out.get(record.key)):
                table[:, row] = self.uses(record), np.maximum(table[1, row], self._rms_of(found))
        return table


def _usual_ratio(readings: Array, low: float, high: float) -> float:
    """Share of the budget over RMS, where the RMS is between two bounds. Zero if it nowhere is."""
    uses, rms = readings
    wanted = (low < rms) & (rms < high) & (uses > 0) & np.isfinite(uses)
    return float(np.median(uses[wanted] / rms[wanted])) if wanted.any() else 0.0
