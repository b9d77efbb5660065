"""The search from first build to last: what to build when, and when to stop."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass

from optuna.distributions import CategoricalDistribution

from autotune.errors import BackendError
from autotune.measure.problem import Problem
from autotune.measure.session import Session
from autotune.policy import Options, Policy, digest, policy_key
from autotune.search.beliefs import Beliefs
from autotune.search.constraints import Constraints
from autotune.search.progress import Progress
from autotune.search.records import Record
from autotune.search.repair import OutOfBuilds, repair
from autotune.search.space import CHOICES, STOCK, Point, Space, first_groups
from autotune.search.study import Params, Study
from autotune.search.trials import Trials
from autotune.sensitivity.probes import probe_groups
from autotune.sensitivity.result import Sensitivity
from autotune.tensors import Array

log = logging.getLogger(__name__)

FINALISTS = 3
OUT_OF_HOPE = "no other policy is likely to meet the budget"

_PROBE_SHARE = 0.3  # of --timeout
_FAILURES_TO_GIVE_UP = 3
_MOST_REPAIRS = 2
_BUILDS_PER_REPAIR = 24
_NEAR_MISS = 10.0


@dataclass(frozen=True)
class Effort:
    trials: int
    seed: int
    margin: float | None
    build_timeout: float | None
    start: Policy | None
    """A saved policy to try first."""


class Tuner:
    def __init__(
        self,
        session: Session,
        problem: Problem,
        study: Study,
        constraints: Constraints,
        effort: Effort,
    ) -> None:
        self.session, self.problem, self.study, self.effort = session, problem, study, effort
        self._constraints = constraints
        self._groups = first_groups(problem.layers, constraints)
        self.space = self._space(self._groups)
        self.trials = Trials(session, study, effort.trials, effort.build_timeout, self._params)
        self.stopped = ""
        self._repaired: set[str] = set()
        self._progress = Progress(problem.checks, self.trials)
        self._seeds = self._seed_policies()
        self.beliefs: Beliefs

    def begin(self) -> None:
        """Probe while the baseline builds, and go on to the next seed for as long as that fails."""
        if self.session.measures:
            self._start_baseline()
        sensitivity = self._probe()
        self.space = self._space([group.layers for group in sensitivity.groups])
        self.beliefs = Beliefs(self.space, sensitivity, self.problem, self.effort.margin)
        self._seeds = self._seed_policies(self.beliefs.errors.usable)
        self.trials.modelled_cost = lambda p: self.beliefs.times.modelled(self.space.point(p))
        self._absorb()
        while self.session.measures and self.trials.baseline is None and not self._must_stop():
            if not self.session.pool.busy and not self.trials.has_landed:
                self._start_baseline()
            self._poll()

    def search(self) -> None:
        """For the full margin first. Failing that, for the accuracy of a stock policy."""
        margin = self.beliefs.margin
        margin.last_resort = False
        self._build_candidates()
        had_peer, margin.last_resort = margin.peer is not None, True
        self._absorb()
        if margin.peer is not None and not had_peer:
            self._build_candidates()

    def _build_candidates(self) -> None:
        self.stopped = ""
        self._absorb()
        while not self._must_stop():
            while self.session.pool.has_room and self.trials.left > 0 and (step := self._next()):
                self.trials.start(*step)
            if self.trials.in_flight:
                while not self._poll() and not self._must_stop():
                    pass
                self._repair()
            elif not self._repair(last_resort=True):
                self.stopped = self._why_finished()
        self.trials.cancel()
        self._absorb()

    def _why_finished(self) -> str:
        if self._start_suffices():
            return "the saved policy meets the budget"
        if self.trials.left <= 0:
            return f"it reached the limit of {self.trials.most} builds"
        if self.beliefs.best() is None:
            return OUT_OF_HOPE
        return "no predicted gain exceeds timing noise"

    def _must_stop(self) -> bool:
        """Time is left for confirmation, which may have to build its finalist again."""
        if self.session.interrupted:
            self.stopped = "it was interrupted"
        elif self.session.seconds_left < 1.5 * self.trials.typical_seconds:
            self.stopped = "it reached the time limit"
        return bool(self.stopped)

    def _poll(self) -> bool:
        if changed := self.trials.poll():
            self._absorb()
        return changed

    def _absorb(self) -> None:
        records, beliefs = self.trials.records, self.beliefs
        failed = [record for record in records if record.failure is not None]
        if (
            len(failed)
            == len(records)
            >= min(_FAILURES_TO_GIVE_UP, len(self._seeds), self.trials.most)
        ):
            raise BackendError(f"every build failed: {failed[-1].failure}")
        beliefs.update(records)
        for (operator, choice), reason in beliefs.dropped.items():
            if reason is not None:
                self.session.warn(f"{operator} in {CHOICES[choice]} {reason} on this runtime")
        if beliefs.errors.tf32_means[False]:
            self.session.warn("this runtime rounds fp32 products to TF32 even with TF32 turned off")
        self._progress.report(records, beliefs.best())
        passing = beliefs.passing()
        keep = [*passing[:FINALISTS], *[r for r in passing if not r.policy.barriers][:1]]
        self.trials.keep_files_of({r.key for r in keep + [r for r in records if r.label in STOCK]})

    def _next(self) -> tuple[str, Policy] | None:
        if self.effort.start is not None:
            first = self._seeds[0][1]
            if first in self.trials.running or self._start_suffices():
                return None
        allowed = self.beliefs.allowed()
        for label, policy in self._seeds:
            choices = self.space.point(policy).choices
            hopeless = not all(allowed[g, c] for g, c in enumerate(choices))
            if self.trials.is_new(policy) and (label in (*STOCK, "saved policy") or not hopeless):
                return label, policy
        if any(policy in self.trials.running for _, policy in self._seeds):
            return None  # each tells what a whole form costs, and proposals would be guesses
        if not self.beliefs.trials:
            return None
        proposal = self.beliefs.propose(
            self.trials.running,
            lambda p: self.trials.is_new(self.space.policy(p)),
            self.effort.seed,
        )
        return (proposal[0], self.space.policy(proposal[1])) if proposal else self._finer()

    def _finer(self) -> tuple[str, Policy] | None:
        """The last thing to try where the closest candidate narrowly misses."""
        beliefs, checks = self.beliefs, self.problem.checks
        closest = min(beliefs.candidates(), key=lambda r: r.used(checks), default=None)
        if closest is None or self.trials.in_flight or not 1 < closest.used(checks) < _NEAR_MISS:
            return None
        point = beliefs.point(closest)
        policy = self.space.policy(finer := self.space.finer(point))
        return ("finest form", policy) if finer != point and self.trials.is_new(policy) else None

    def _start_suffices(self) -> bool:
        if self.effort.start is None:
            return False
        key = policy_key(self._seeds[0][1])
        return any(record.key == key for record in self.beliefs.passing())

    def _seed_policies(self, usable: Array | None = None) -> list[tuple[str, Policy]]:
        """Stock policies apart, a seed takes fp32 wherever its own choice is not `usable`."""
        space, seeds = self.space, []
        for label, point in space.seeds():
            in_range = point if usable is None or label in STOCK else space.within(point, usable)
            seeds.append((label, space.policy(in_range)))
        if self.effort.start is not None:
            seeds.insert(0, ("saved policy", self.effort.start))
        unique = {policy_key(policy): (label, policy) for label, policy in reversed(seeds)}
        return [seed for seed in seeds if unique[policy_key(seed[1])][0] == seed[0]]

    def _start_baseline(self) -> None:
        """Every process that shares the study picks the same one."""
        done = [
            (r.label, r.policy) for r in self.trials.records if r.failure is None and r.cost == 1
        ]
        untried = [seed for seed in self._seeds if self.trials.record_of(seed[1]) is None]
        if not done and not untried:
            done = [(r.label, r.policy) for r in self.trials.records if r.failure is None]
        self.trials.start(*(done or untried)[0], as_baseline=True)

    def _probe(self) -> Sensitivity:
        key = f"probes:{digest(self._groups)}"
        if (kept := self.study.recall(key)) is not None:
            return Sensitivity.model_validate(kept)
        session = self.session
        enough = session.seconds + _PROBE_SHARE * session.seconds_left
        found, complete = probe_groups(
            session,
            self.problem,
            self._groups,
            lambda: session.interrupted or session.seconds > enough,
        )
        if complete:
            self.study.keep(key, found.model_dump(mode="json"))
        return found

    def _space(self, groups: list[list[str]]) -> Space:
        found = self.session.description
        return Space(
            self.problem.layers,
            groups,
            self._constraints,
            found.environment.backend,
            Options(profile=self.problem.profile),
            found.capabilities,
        )

    def _params(self, policy: Policy) -> Params:
        point = self.space.point(policy)
        precisions, switch = (
            CategoricalDistribution(CHOICES),
            CategoricalDistribution([False, True]),
        )
        params = {
            f"layer {group.name}": (CHOICES[choice], precisions)
            for group, choice in zip(self.space.groups, point.choices, strict=True)
        }
        switches = {"tf32": policy.options.tf32, "barriers": bool(policy.barriers)}
        for name, value in (item for each in self.space.alternatives for item in each.items()):
            switches[f"{name}={value}"] = getattr(policy.options, name) == value
        return {**params, **{name: (on, switch) for name, on in switches.items()}}

    def _repair(self, last_resort: bool = False) -> bool:
        """Bisect a candidate that should have passed and would be the best. True if one was."""
        suspect = self._suspect(last_resort)
        if suspect is None or self.trials.left <= 0 or len(self._repaired) >= _MOST_REPAIRS:
            return False
        self._repaired.add(suspect.key)
        beliefs, wrong = self.beliefs, self.beliefs.point(suspect)
        far_off = beliefs.is_wrong(suspect)
        if far_off:
            log.info("Trial %d is far less accurate than rounding explains", suspect.number)
        allowance = self.trials.count + _BUILDS_PER_REPAIR

        def cured(label: str, point: Point) -> bool:
            policy = self.space.policy(point)
            while (record := self.trials.record_of(policy)) is None:
                new = self.trials.is_new(policy)
                spent = self.trials.left <= 0 or self.trials.count >= allowance
                if self._must_stop() or (new and spent):
                    raise OutOfBuilds
                if new and self.session.pool.has_room:
                    self.trials.start(label, policy)
                    self._absorb()
                self._poll()
            passes = record.used(self.problem.checks) <= 1
            return passes or (far_off and record.sound and not beliefs.is_wrong(record))

        if cure := repair(self.space, wrong, cured):
            beliefs.barriers = (*wrong.barriers, *cure.barriers)
            for group in cure.raised:
                beliefs.miscompiled[group, wrong.choices[group]] = True
        return True

    def _suspect(self, last_resort: bool) -> Record | None:
        beliefs, checks = self.beliefs, self.problem.checks
        best, allowed = beliefs.best(), beliefs.allowed()
        stuck = last_resort and best is None
        to_beat = 0.95 * (best.cost or 0) if best else math.inf
        fresh = [r for r in beliefs.candidates() if r.key not in self._repaired]
        fresh = [r for r in fresh if r.label not in ("barriers", "raised region")]
        for record in sorted(fresh, key=lambda r: r.cost or 0):
            point = beliefs.point(record)
            if (
                (record.cost or 0) < to_beat
                and point.barriers == beliefs.barriers
                and beliefs.is_wrong(record)
                and all(allowed[g, c] for g, c in enumerate(point.choices))
                and ((stuck and not beliefs.is_outclassed(record)) or self._would_pass(record))
            ):
                return record
        if last_resort and not beliefs.passing() and not self._repaired:
            near = [r for r in fresh if 1 < r.used(checks) < _NEAR_MISS and r.label == "fp32"]
            return min(near, key=lambda r: r.used(checks), default=None)
        return None

    def _would_pass(self, record: Record) -> bool:
        """Wait for the whole-model trials, which tell what TF32 means and calibrate the rest."""
        settled = not any(
            policy in self.trials.running or self.trials.is_new(policy)
            for _, policy in self._seeds[:3]
        )
        return settled and self.beliefs.should_pass(self.beliefs.point(record))
