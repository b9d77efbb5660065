"""The Optuna study: every trial of one budget, shared by every process that works on it.

Its name is `NAME/<what is measured>/<budget>`. Studies that differ only in the budget lend one
another their trials.
"""

from __future__ import annotations

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import optuna
import psutil
from optuna.distributions import BaseDistribution
from optuna.exceptions import DuplicatedStudyError, UpdateFinishedTrialError
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from pydantic import ValidationError

from autotune.budget import Check
from autotune.errors import AutotuneError, InputError
from autotune.policy import Policy, digest, policy_key
from autotune.search.records import Record
from autotune.search.storage import (
    Location,
    close_storage,
    is_url,
    open_storage,
    quiet_optuna,
    storage_errors,
)

BEAT_SECONDS = 10.0
DEAD_AFTER_SECONDS = 60.0

_SUSPECT_STREAK = 3

Params = Mapping[str, tuple[Any, BaseDistribution]]


class Study:
    """`identity` names, in words, everything that a measurement depends on besides its policy."""

    def __init__(
        self,
        location: Location,
        name: str,
        identity: Mapping[str, str],
        checks: Sequence[Check],
        limits: str,
    ) -> None:
        self._location, self._checks, self._limits = location, checks, limits
        self._storage = open_storage(location)
        self._me = {
            "host": _host(),
            "pid": os.getpid(),
            "since": psutil.Process().create_time(),
            "run": uuid.uuid4().hex[:8],
        }
        self._forgotten: set[int] = set()
        self._parsed: dict[int, Record] = {}
        self._beats: dict[str, tuple[object, float]] = {}
        self._mine: set[int] = set()
        self._closing = threading.Event()
        self.notes: list[str] = []
        try:
            with self._guard():
                self._join(name, identity)
        except BaseException:
            close_storage(self._storage)
            raise
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    def close(self) -> None:
        self._closing.set()
        self._heart.join()
        with suppress(AutotuneError):
            for trial in list(self._mine):
                self.abandon(trial)
        close_storage(self._storage)

    def recall(self, key: str) -> Any:
        """What this study, or one with another budget, has kept under `key`."""
        with self._guard():
            stores = (self._storage.get_study_system_attrs(i) for i in (self._id, *self._siblings))
            return next(
                (store[f"autotune:{key}"] for store in stores if f"autotune:{key}" in store), None
            )

    def keep(self, key: str, value: Any) -> None:
        with self._guard():
            self._storage.set_study_system_attr(self._id, f"autotune:{key}", value)

    def records(self) -> list[Record]:
        """The finished trials in order, one for each policy. A success outranks a failure."""
        with self._guard():
            found = self._records_of(self._id)
        unique: dict[str, Record] = {}
        for record in sorted(found, key=lambda record: record.failure is not None):
            unique.setdefault(record.key, record)
        return sorted(unique.values(), key=lambda record: record.number)

    def running(self) -> list[Policy]:
        """What live processes are building. A dead one's trials are given up, to be built anew."""
        with self._guard():
            return [Policy.model_validate(trial.user_attrs["policy"]) for trial in self._live()]

    def claim(self, policy: Policy, label: str, params: Params) -> int | None:
        """Start a trial, unless another process got to this policy first."""
        key = policy_key(policy)
        attributes = {"key": key, "label": label, "policy": _dump(policy), "owner": self._me}
        template = optuna.trial.create_trial(
            state=TrialState.RUNNING,
            params={name: value for name, (value, _) in params.items()},
            distributions={name: distribution for name, (_, distribution) in params.items()},
            user_attrs=attributes,
        )
        with self._guard():
            trial = self._storage.create_new_trial(self._id, template)
            self._mine.add(trial)
            number = self._storage.get_trial_number_from_id(trial)
            rivals = [t for t in self._live() if t.user_attrs["key"] == key and t.number < number]
        if rivals or any(record.key == key for record in self.records()):
            self.abandon(trial)
            return None
        return trial

    def finish(self, trial: int, record: Record) -> None:
        record = record.model_copy(update={"limits": self._limits})
        with self._guard():
            try:
                self._storage.set_trial_user_attr(trial, "record", _dump(record))
                if record.failure is not None:
                    self._storage.set_trial_state_values(trial, TrialState.FAIL)
                else:
                    optuna.Trial(self._study, trial).set_constraint("error", self._excess(record))
                    cost = [record.cost or 0.0]
                    self._storage.set_trial_state_values(trial, TrialState.COMPLETE, cost)
            except UpdateFinishedTrialError:  # this process was taken for dead
                self._add(record)
        self._mine.discard(trial)

    def abandon(self, trial: int) -> None:
        self._mine.discard(trial)
        with self._guard(), suppress(UpdateFinishedTrialError):
            self._storage.set_trial_state_values(trial, TrialState.FAIL)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        with storage_errors(self._location), quiet_optuna():
            yield

    def _join(self, name: str, identity: Mapping[str, str]) -> None:
        family = f"{name}/{digest(identity)}"
        full = f"{family}/{digest([check.limit for check in self._checks])[:8]}"
        others = [s for s in self._storage.get_all_studies() if s.study_name.startswith(f"{name}/")]
        strangers = [s for s in others if not s.study_name.startswith(family)]
        if strangers and len(strangers) == len(others):
            theirs = strangers[-1].user_attrs.get("identity", {})
            changes = [
                f"{what} ({theirs[what]} there, {value} here)"
                for what, value in identity.items()
                if theirs.get(what, value) != value
            ]
            reason = f"the study {name!r} has another {' and '.join(changes) or 'set-up'}"
            if is_url(self._location):
                raise InputError(f"{reason}; to start a separate one, give it a name with --study")
            self.notes.append(f"{reason}, so its measurements are not reused")
        with suppress(DuplicatedStudyError):
            self._storage.create_new_study([StudyDirection.MINIMIZE], full)
        self._id = self._storage.get_study_id_from_name(full)
        self._study = optuna.Study(full, self._storage, optuna.samplers.RandomSampler())
        if "identity" not in self._storage.get_study_user_attrs(self._id):
            self._storage.set_study_user_attr(
                self._id, "budget", {c.label: c.limit for c in self._checks}
            )
            self._storage.set_study_user_attr(self._id, "identity", dict(identity))
        self._siblings = [
            self._storage.get_study_id_from_name(s.study_name)
            for s in others
            if s.study_name.startswith(family) and s.study_name != full
        ]
        for study in (self._id, *self._siblings):
            self._forget_doubtful_failures(study)
        known = {record.key for record in self._records_of(self._id)}
        for record in (r for sibling in self._siblings for r in self._records_of(sibling)):
            if record.key not in known:
                known.add(record.key)
                self._add(record.model_copy(update={"reused": True}))

    def _forget_doubtful_failures(self, study: int) -> None:
        """Those under other limits, and those that look like the machine's fault: all of a run's
        builds, or a streak of them at its end.
        """
        runs: dict[str, list[tuple[int, Record]]] = {}
        for trial, record in self._finished(study):
            if record.failure is not None and record.limits != self._limits:
                self._forgotten.add(trial._trial_id)
            if "owner" in trial.user_attrs:
                run = runs.setdefault(digest(trial.user_attrs["owner"]), [])
                run.append((trial._trial_id, record))
        for run in runs.values():
            streak = list(takewhile(lambda each: each[1].failure is not None, reversed(run)))
            if len(streak) >= min(len(run), _SUSPECT_STREAK):
                self._forgotten.update(trial_id for trial_id, _ in streak)

    def _add(self, record: Record) -> None:
        worked = record.failure is None
        trial = optuna.trial.create_trial(
            state=TrialState.COMPLETE if worked else TrialState.FAIL,
            value=(record.cost or 0.0) if worked else None,
            user_attrs={"key": record.key, "label": record.label, "record": _dump(record)},
            constraints={"error": self._excess(record)} if worked else None,
        )
        self._storage.create_new_trial(self._id, trial)

    def _excess(self, record: Record) -> float:
        return min(record.used(self._checks), 1e9) - 1  # JSON has no infinity

    def _records_of(self, study: int) -> list[Record]:
        return [r for trial, r in self._finished(study) if trial._trial_id not in self._forgotten]

    def _finished(self, study: int) -> Iterator[tuple[FrozenTrial, Record]]:
        """A trial counts from when its record is stored, even if its process then dies."""
        for trial in self._storage.get_all_trials(study, deepcopy=False):
            if "record" in trial.user_attrs:
                if trial._trial_id not in self._parsed:
                    self._parsed[trial._trial_id] = _parse(trial)
                yield trial, self._parsed[trial._trial_id]

    def _live(self) -> list[FrozenTrial]:
        live = []
        for trial in self._storage.get_all_trials(self._id, False, [TrialState.RUNNING]):
            if trial._trial_id in self._mine or self._alive(trial.user_attrs["owner"]):
                live.append(trial)
            else:
                self.abandon(trial._trial_id)
        return live

    def _alive(self, owner: dict[str, Any]) -> bool:
        """By whether its heartbeat changes, so that clocks need not agree."""
        if owner["host"] == self._me["host"] and _has_exited(owner):
            return False
        key = _beat_key(owner)
        beat = self._storage.get_study_system_attrs(self._id).get(key)
        if key not in self._beats or self._beats[key][0] != beat:
            self._beats[key] = beat, time.monotonic()
        return time.monotonic() - self._beats[key][1] < DEAD_AFTER_SECONDS

    def _beat(self) -> None:
        while not self._closing.wait(BEAT_SECONDS):
            with suppress(AutotuneError), storage_errors(self._location):
                if self._mine:
                    self._storage.set_study_system_attr(self._id, _beat_key(self._me), time.time())


def _has_exited(owner: Mapping[str, Any]) -> bool:
    try:
        process = psutil.Process(owner["pid"])
        same = abs(process.create_time() - owner["since"]) < 2
        return not same or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _beat_key(owner: Mapping[str, Any]) -> str:
    return f"autotune:beat:{digest(dict(owner))}"


def _host() -> str:
    """Process ids mean the same within one boot of one container."""
    boot, namespace = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
    local = [boot.read_text(), namespace.stat().st_ino] if namespace.exists() else []
    return digest([socket.gethostname(), *local])


def _dump(value: Policy | Record) -> Any:
    return value.model_dump(mode="json", exclude_defaults=True, by_alias=True)


def _parse(trial: FrozenTrial) -> Record:
    try:
        return Record.model_validate({**trial.user_attrs["record"], "number": trial.number})
    except ValidationError:
        raise InputError("the study was written by a newer autotune; upgrade this one") from None
