"""Running trials: claiming them in the study, building them in workers, keeping their files."""

from __future__ import annotations

import logging
import shutil
import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from autotune.backends.base import Built
from autotune.errors import BackendError, DiskError, InputError
from autotune.measure import tasks
from autotune.measure.session import Session
from autotune.policy import Policy, policy_key
from autotune.search.records import Record
from autotune.search.study import Params, Study
from autotune.workers.pool import Task

log = logging.getLogger(__name__)

_FIRST_BUILD_SECONDS = 2 * 3600.0
_LATER_BUILDS = 20  # times as long as the first may take
_SHORTEST_LIMIT = 120.0
_RETIME_SECONDS = 60.0
_DRIFT = 0.05


@dataclass
class _Flight:
    task: Task
    trial: int | None
    """None for a baseline that the study has already, and that is built here only to be timed."""
    label: str
    policy: Policy


class Trials:
    """Latencies are stored relative to a baseline: the first policy that builds, timed here."""

    def __init__(
        self,
        session: Session,
        study: Study,
        most: int,
        build_timeout: float | None,
        params: Callable[[Policy], Params],
    ) -> None:
        self.session, self.study, self.most = session, study, most
        self._build_timeout, self._params = build_timeout, params
        self.modelled_cost: Callable[[Policy], float] | None = None
        self.records = study.records()
        self.running = study.running()
        self.built: dict[str, Built] = {}
        self.baseline: str | None = None
        self._baseline_ms: list[float] = []
        self._retimed_at = time.monotonic()
        self._retiming: Task | None = None
        self._flights: list[_Flight] = []
        self._durations: list[float] = []
        self._refreshed_at = time.monotonic()

    @property
    def count(self) -> int:
        return sum(not record.reused for record in self.records)

    @property
    def left(self) -> int:
        return self.most - self.count - len(self.running)

    @property
    def in_flight(self) -> bool:
        return bool(self._flights or self.running or self._retiming)

    @property
    def has_landed(self) -> bool:
        """Whether a trial has ended that `poll` has yet to take in."""
        return any(flight.task.done for flight in self._flights)

    @property
    def typical_seconds(self) -> float:
        return statistics.median(self._durations) if self._durations else 0.0

    @property
    def limit(self) -> float:
        """For one build."""
        if self._build_timeout is not None:
            return self._build_timeout
        if not self._durations:
            return _FIRST_BUILD_SECONDS
        return max(_SHORTEST_LIMIT, _LATER_BUILDS * self._durations[0])

    def record_of(self, policy: Policy) -> Record | None:
        key = policy_key(policy)
        return next((record for record in self.records if record.key == key), None)

    def is_new(self, policy: Policy) -> bool:
        return self.record_of(policy) is None and policy not in self.running

    def folder(self, key: str) -> Path:
        return self.session.scratch.path / key

    def start(self, label: str, policy: Policy, *, as_baseline: bool = False) -> None:
        trial = (
            self.study.claim(policy, label, self._params(policy)) if self.is_new(policy) else None
        )
        if trial is not None or as_baseline:
            arguments = policy, self.folder(policy_key(policy))
            task = self.session.pool.submit(Task(tasks.measure, arguments, self.limit, builds=True))
            self._flights.append(_Flight(task, trial, label, policy))
        self._refresh()

    def poll(self) -> bool:
        """Wait a moment. True if any trial ended, here or elsewhere."""
        before = len(self.records), len(self.running)
        landed = [flight for flight in self._flights if flight.task.done]
        if not landed:
            self.session.pool.poll()
        for flight in landed:
            self._flights.remove(flight)
            self._land(flight)
        retimed = self._retime() if landed or self._retiming else False
        elsewhere = len(self.running) > sum(f.trial is not None for f in self._flights)
        if landed or (elsewhere and time.monotonic() > self._refreshed_at + 0.5):
            self._refresh()
        return bool(landed) or retimed or before != (len(self.records), len(self.running))

    def cancel(self) -> None:
        """Keep what has ended, and give up the rest."""
        flights, self._flights = self._flights, []
        if self._retiming is not None:
            self.session.pool.cancel(self._retiming)
            self._retiming = None
        for flight in flights:
            if flight.task.done:
                self._land(flight)
            else:
                self.session.pool.cancel(flight.task)
                shutil.rmtree(self.folder(policy_key(flight.policy)), ignore_errors=True)
                if flight.trial is not None:
                    self.study.abandon(flight.trial)
        self._refresh()

    def keep_files_of(self, keys: Collection[str]) -> None:
        for key in [key for key in self.built if key not in keys and key != self.baseline]:
            del self.built[key]
            shutil.rmtree(self.folder(key), ignore_errors=True)

    def _refresh(self) -> None:
        self.running = self.study.running()
        self.records = self.study.records()
        self._refreshed_at = time.monotonic()

    def _land(self, flight: _Flight) -> None:
        task, record = flight.task, Record(label=flight.label, policy=flight.policy)
        if isinstance(task.error, DiskError | InputError):
            raise task.error
        if task.error is not None:
            record.failure = str(task.error)
            shutil.rmtree(self.folder(record.key), ignore_errors=True)
            known = self.record_of(flight.policy)
            if flight.trial is None and known is not None and known.failure is None:
                raise BackendError(f"the study's baseline cannot be built here: {task.error}")
        else:
            record = self._measured(record, task.value)
            self._durations.append(task.seconds)
            for other in self._flights:
                other.task.limit = self.limit
            if record.unstable or record.fault:
                self.session.pool.retire_if_idle(task.worker)  # it may have written out of bounds
        record.seconds = task.seconds
        if flight.trial is not None:
            self.study.finish(flight.trial, record)

    def _measured(self, record: Record, measured: tasks.Measured) -> Record:
        record = record.with_findings(measured.findings).with_timing(measured.timing)
        record.kernels = [
            (list(kernel.nodes), kernel.ms) for kernel in measured.kernels if kernel.ms
        ]
        self.built[record.key] = measured.built
        if self.baseline is None:
            self.baseline = record.key
            self._baseline_ms += [measured.timing.median] if measured.timing else []
        if measured.timing is not None:
            record.cost = measured.timing.median / self._baseline_ms[-1]
        else:
            assert self.modelled_cost is not None
            record.cost = self.modelled_cost(record.policy)
        return record

    def _retime(self) -> bool:
        """Time the baseline again now and then, to follow a GPU that warms up or is shared.

        True when that has just ended, and so freed a worker.
        """
        task = self._retiming
        if task is not None and task.done:
            self._retiming, self._retimed_at = None, time.monotonic()
            if task.error is None:
                self.note_baseline(task.value[0].median)
        due = time.monotonic() > self._retimed_at + max(_RETIME_SECONDS, 4 * self.typical_seconds)
        if task is None and due and self._baseline_ms and self.session.pool.has_room:
            assert self.baseline is not None
            arguments = ([self.built[self.baseline]],)
            self._retiming = self.session.pool.submit(
                Task(tasks.time_in_turn, arguments, self.limit)
            )
        return task is not None and task.done

    def note_baseline(self, latency_ms: float) -> None:
        if self._baseline_ms and abs(latency_ms / self._baseline_ms[0] - 1) > _DRIFT:
            self.session.warn(
                f"the baseline's latency drifted by over {_DRIFT:.0%} during the run; candidates "
                "are compared relative to it, and the finalists are timed in turn"
            )
        self._baseline_ms.append(latency_ms)
