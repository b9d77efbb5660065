"""Confirmation: finalists are timed in turn, and the fastest must hold up in a fresh process."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from autotune.backends.base import Built
from autotune.errors import BackendError, DiskError
from autotune.measure import tasks
from autotune.measure.session import Session
from autotune.search.progress import error_in_words
from autotune.search.propose import TIMING_NOISE
from autotune.search.records import Record
from autotune.search.space import STOCK
from autotune.search.tuner import FINALISTS, Tuner
from autotune.workers.pool import Task

log = logging.getLogger(__name__)

_REPEAT_SECONDS = 60.0
_SHORTEST_REPEAT_SECONDS = 2.0
_MOST_ROUNDS = 4
_MOST_RETRIES = 2


@dataclass(frozen=True)
class Winner:
    record: Record
    built: Built
    confirmed: tasks.Confirmed


def confirm(
    session: Session,
    record: Record,
    built: Built,
    limit: float,
    runs: int = tasks.CONFIRM_RUNS,
) -> Winner:
    """Check the very file, on every sample. The caller judges the result."""
    session.fresh_worker()
    seconds = min(_REPEAT_SECONDS, max(session.seconds_left / 2, _SHORTEST_REPEAT_SECONDS))
    confirmed: tasks.Confirmed = session.run(
        tasks.confirm, built, runs, seconds, limit=limit + seconds
    )
    record = record.with_findings(confirmed.findings).with_timing(confirmed.timing)
    return Winner(record, built, confirmed)


class Finals:
    def __init__(self, tuner: Tuner) -> None:
        self.tuner, self.session, self.trials = tuner, tuner.session, tuner.trials
        self.timings: dict[str, tasks.Timing] = {}

    def run(self) -> Winner | None:
        """Search and confirm. When finalists fail, aim lower and search on."""
        beliefs = self.tuner.beliefs
        jobs, rounds = self.session.pool.size, 0
        while True:
            if rounds < _MOST_ROUNDS:
                self.session.pool.resize(jobs)
                self._search()
            else:
                beliefs.margin.ceiling = 0.0  # only the most accurate are left to hope for
                beliefs.update(self.trials.records)
            rounds += 1
            finalists = self._finalists()
            if not finalists:
                return None
            for record in self._by_speed(finalists):
                if record.key in {r.key for r in self._finalists()} and (won := self._try(record)):
                    return won

    def closest(self) -> tuple[Record, Winner | None]:
        """For a miss: the most accurate candidate, checked on every sample if there is time."""
        beliefs, checks = self.tuner.beliefs, self.tuner.problem.checks
        records = beliefs.candidates() or [r for _, r in beliefs.trials if r.failure is None]
        if not records:
            if self.session.interrupted:
                raise KeyboardInterrupt
            failures = [r.failure for _, r in beliefs.trials]
            cause = failures[-1] if failures else f"the search stopped because {self.tuner.stopped}"
            raise BackendError(f"no build succeeded: {cause}")
        uses = beliefs.margin.uses
        record = min(records, key=lambda r: (not r.sound, sorted(uses(r), reverse=True)))
        if not record.sound or record.key in beliefs.overruled:
            return record, None
        known = max(
            record, beliefs.margin.held_out.get(record.key, record), key=lambda r: r.used(checks)
        )
        if self._hurried():
            return known, None
        try:
            winner = confirm(self.session, record, self._built(record), self.trials.limit)
        except DiskError:
            raise
        except BackendError:
            return known, None
        still_misses = winner.record.used(checks) > 1
        return (winner.record, winner) if still_misses else (known, None)

    def _search(self) -> None:
        """The margin must hold on the held-out samples too. They are tried on warm workers."""
        self.tuner.search()
        beliefs, retries = self.tuner.beliefs, _MOST_RETRIES
        while self.tuner.problem.data.held_out and not self._hurried():
            untried = [r for r in self._finalists() if r.key not in beliefs.margin.held_out]
            if not untried:
                return
            leader, had_peer = beliefs.best(), beliefs.margin.peer is not None
            self._screen(untried)
            settled_for_less = beliefs.margin.peer is not None and not had_peer
            if retries and leader and (settled_for_less or not beliefs.margin.is_met(leader)):
                retries -= 1
                self.tuner.search()

    def _screen(self, records: list[Record]) -> None:
        """One that cannot be built or run is left to fail confirmation."""
        beliefs, trials = self.tuner.beliefs, self.trials
        arguments = [(r.policy, trials.folder(r.key), trials.built.get(r.key)) for r in records]
        work = [Task(tasks.screen, each, trials.limit) for each in arguments]
        self.session.pool.run(work)
        for record, task in zip(records, work, strict=True):
            if isinstance(task.error, DiskError):
                raise task.error
            found = record
            if task.error is None:
                trials.built[record.key], findings = task.value
                found = record.with_findings(findings)
                figures = error_in_words(found, self.tuner.problem.checks)
                log.info("Trial %d on the held-out samples: %s", record.number, figures)
            beliefs.margin.held_out[record.key] = found
        beliefs.update(trials.records)

    def _hurried(self) -> bool:
        session = self.session
        return session.interrupted or session.seconds_left < 3 * self.trials.typical_seconds

    def _finalists(self) -> list[Record]:
        beliefs = self.tuner.beliefs
        passing = beliefs.passing()
        on_aim = [record for record in passing if beliefs.margin.is_met(record)]
        count = FINALISTS if self.session.measures and not self._hurried() else 1
        near = [r for r in on_aim[:count] if (r.cost or 0) <= 1.15 * (on_aim[0].cost or 0)]
        plain = [r for r in on_aim if not r.policy.barriers][:1]
        level = [r for r in on_aim if (r.cost or 0) <= (1 + TIMING_NOISE) * (on_aim[0].cost or 0)]
        near += sorted(level, key=_complexity)[: count > 1]
        return list({record.key: record for record in near + plain or passing[:1]}.values())

    def _by_speed(self, finalists: list[Record]) -> list[Record]:
        """Within timing noise the simpler policy wins, and a barrier must earn its place."""
        if self.session.measures:
            self._time_in_turn(finalists)
        timed = all(record.key in self.timings for record in finalists)

        def time(record: Record) -> float:
            value = self.timings[record.key].median if timed else record.cost or 0.0
            return value * record.handicap

        near = min(map(time, finalists)) * (1 + TIMING_NOISE * self.session.measures)
        return sorted(finalists, key=lambda r: (max(time(r), near), _complexity(r)))

    def _time_in_turn(self, finalists: list[Record]) -> None:
        stock = [r for r in self.trials.records if r.label in STOCK and r.key in self.trials.built]
        try:
            engines = {r.key: self._built(r) for r in finalists + [r for r in stock if r.sound]}
            if len(engines) < 2 or self.session.interrupted or self.session.seconds_left < 0:
                return
            log.info("Timing %d engines in turn", len(engines))
            self.session.fresh_worker()
            self.session.expect_fresh_worker()
            limit = self.trials.limit * len(engines)
            found = self.session.run(tasks.time_in_turn, list(engines.values()), limit=limit)
        except DiskError:
            raise
        except BackendError as error:
            self.session.warn(f"the finalists could not be timed in turn: {error}")
            return
        self.session.check_gpu_is_free()
        self.timings.update(zip(engines, found, strict=True))
        if self.trials.baseline in engines:
            self.trials.note_baseline(self.timings[self.trials.baseline].median)

    def _built(self, record: Record) -> Built:
        """A trial from an earlier run or another machine has no files here."""
        trials = self.trials
        if record.key not in trials.built:
            arguments = record.policy, trials.folder(record.key)
            trials.built[record.key] = self.session.run(tasks.build, *arguments, limit=trials.limit)
        return trials.built[record.key]

    def _try(self, record: Record) -> Winner | None:
        beliefs, checks = self.tuner.beliefs, self.tuner.problem.checks
        log.info("Confirming trial %d", record.number)
        wary = any(each.unstable for _, each in beliefs.trials)
        runs = tasks.WARY_RUNS if wary else tasks.CONFIRM_RUNS
        try:
            winner = confirm(self.session, record, self._built(record), self.trials.limit, runs)
            found = winner.record
        except DiskError:
            raise
        except BackendError as error:
            found = record.model_copy(update={"failure": f"in confirmation, {error}"})
        else:
            if found.used(checks) <= 1:
                timed = found.with_timing(self.timings.get(record.key))
                return Winner(timed, winner.built, winner.confirmed)
        reason = found.failure or found.unstable or found.fault or "it is over the budget"
        log.info("Trial %d failed confirmation: %s", record.number, reason)
        if found.sound and found.fault is None:  # other samples or kernels are harder
            safe = 0.95 * record.used(checks) / found.used(checks)
            beliefs.margin.ceiling = min(beliefs.margin.ceiling, safe) or 1e-3
        beliefs.overruled[record.key] = found
        beliefs.update(self.trials.records)
        return None


def _complexity(record: Record) -> tuple[int, ...]:
    policy = record.policy
    options = policy.options.model_dump(exclude_defaults=True, exclude={"profile", "tf32"})
    return len(policy.barriers), len(policy.layers) + len(policy.operators), len(options)
