"""Telling the log how the search is going."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

from autotune.budget import Check
from autotune.search.records import Record
from autotune.search.trials import Trials

log = logging.getLogger(__name__)


class Progress:
    """Each trial's message carries a `status` attribute: one line on the search as a whole."""

    def __init__(self, checks: Sequence[Check], trials: Trials) -> None:
        self._checks, self._trials = checks, trials
        self._told = {record.key for record in trials.records}
        self._estimated = False
        if self._told:
            log.info("Reusing %d earlier trial(s)", len(self._told))

    def report(self, records: Sequence[Record], best: Record | None) -> None:
        trials = self._trials
        left = (
            max(trials.most - trials.count, 0) * trials.typical_seconds / trials.session.pool.size
        )
        remaining = _duration(min(left, max(trials.session.seconds_left, 0)))
        so_far = f"trial {best.number}, {self._figures(best)}" if best else "none yet"
        status = f"{trials.count}/{trials.most} builds, at most {remaining} left. Best: {so_far}"
        for record in records:
            if record.key not in self._told:
                self._told.add(record.key)
                news = self._figures(record) + (" (best so far)" if record is best else "")
                log.info(
                    "Trial %d, %s: %s", record.number, record.label, news, extra={"status": status}
                )
        if trials.typical_seconds and not self._estimated:
            self._estimated = True
            log.info("Estimated time left: at most %s; the search may stop sooner", remaining)

    def _figures(self, record: Record) -> str:
        if record.failure is not None:
            return f"failed: {record.failure}"
        speed = f"modelled cost {record.cost:.2f}"
        if record.latency_ms is not None:
            speed = f"{record.latency_ms:.3f} ms ± {record.spread_ms:.3f}"
        if record.unstable is not None:
            return f"{speed}, rejected as unstable: {record.unstable}"
        return f"{speed}, {error_in_words(record, self._checks)}"


def error_in_words(record: Record, checks: Sequence[Check]) -> str:
    if not math.isfinite(used := record.used(checks)):
        return record.fault or "over the budget"
    return f"{used:.0%} of the budget" if used < 10 else f"{used:.3g} times the budget"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    return f"{math.ceil(seconds / 60)} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
