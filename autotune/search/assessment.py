"""What a history says: which trials can be trusted, which is best, and what is ruled out.

It is a pure function of the set-up and the history, so a stored search can be replayed anywhere.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

import numpy as np

from autotune.search import faults
from autotune.search.acceptance import Acceptance
from autotune.search.failures import Failures, isolate
from autotune.search.faults import RuntimeFault
from autotune.search.history import History, Origin, Proposal, Rejected, Trial
from autotune.search.models.error import ErrorModel
from autotune.search.models.prior import Tf32
from autotune.search.repair import Cure, Untested, repair
from autotune.search.seeds import Purpose
from autotune.search.setup import Observed, Setup
from autotune.search.space import Point, Stock, as_array, lies_in, narrowed
from autotune.spec.policy import policy_key
from autotune.spec.tensors import Array

CLEAR_GAIN = 0.98  # of the latency
_MOST_REPAIRS = 2
_BUILDS_PER_REPAIR = 24
_WORTH_REPAIRING = 0.95  # of the best candidate's latency
_NEAR_MISS = 10.0  # times the budget
_FAR_LESS = 10.0
_NEARLY_ACCEPTED = 0.3  # the log of a predicted utilisation
_TARGETED = Origin.DOMINANT_RAISED, Origin.RETEST


@dataclass(frozen=True)
class Repairs:
    barriers: tuple[str, ...]
    """The barriers that every later policy needs."""
    miscompiled: Array
    """The choices that must be avoided, by group and format."""
    next_test: Proposal | None = None


@dataclass(frozen=True)
class Assessment:
    setup: Setup
    history: History

    @cached_property
    def tf32(self) -> Tf32:
        ran = (trial for trial in self._trials if trial.failure is None)
        by_stock = {self.setup.space.place(trial).stock: trial for trial in ran}
        return faults.detect_tf32(self.setup, by_stock.get(Stock.FP32), by_stock.get(Stock.TF32))

    @cached_property
    def faulty_formats(self) -> dict[faults.RoleFormat, RuntimeFault]:
        return faults.faulty_formats(self.setup.space, [t for t in self._observed if t.is_modelled])

    @cached_property
    def trials(self) -> list[Observed]:
        """Return the trials, counting as unstable any whose format is unstable in others."""
        space, judged = self.setup.space, []
        unstable = {
            pair: self._alike_to_failed(faults.mask(space, [pair]))
            for pair, fault in self.faulty_formats.items()
            if fault is RuntimeFault.UNSTABLE
        }
        for tried in self._observed:
            shared = [pair for pair, mask in unstable.items() if not lies_in(tried.point, ~mask)]
            for role, choice in shared[:1] if tried.trial.sound and not tried.other_form else ():
                use = f"{role} in {space.formats[choice].name}"
                reason = f"it has {use}, which {RuntimeFault.UNSTABLE.value} on this runtime"
                tried = replace(tried, trial=tried.trial.model_copy(update={"unstable": reason}))
            judged.append(tried)
        return judged

    @cached_property
    def modelled(self) -> list[Observed]:
        """Return the trials whose precisions the search chose, and which it can learn from."""
        return [trial for trial in self.trials if trial.is_modelled]

    @cached_property
    def candidates(self) -> list[Observed]:
        """Return the trials that ran soundly and keep to this run's constraints."""
        return [tried for tried in self.trials if tried.trial.sound and tried.permitted]

    @cached_property
    def acceptance(self) -> Acceptance:
        return Acceptance(self.setup, self.history, self.candidates)

    @cached_property
    def within_budget(self) -> list[Observed]:
        """Return the candidates that met the budget on every sample that they were run on."""
        checks, rejected = self.setup.problem.checks, self.history.rejected
        return [c for c in self.candidates if rejected.get(c.trial.key, c.trial).used(checks) <= 1]

    @cached_property
    def accepted(self) -> list[Observed]:
        """Return the candidates that leave enough room for other inputs, best first."""
        return sorted(filter(self.acceptance.accepts, self.within_budget), key=lambda c: c.score)

    @cached_property
    def contenders(self) -> list[Observed]:
        """Return the candidates that may be confirmed, best first.

        A rejection lowers the aim of new builds. But a margin asks for the fastest engine that
        keeps it, so under a margin every candidate that may keep it has its turn.
        """
        literal = self.within_budget if self.setup.margin is not None else ()
        keeping = filter(self.acceptance.keeps_aim, literal)
        return sorted(dict.fromkeys([*self.accepted, *keeping]), key=lambda c: c.score)

    @property
    def best(self) -> Observed | None:
        return self.accepted[0] if self.accepted else None

    @property
    def fastest_feasible(self) -> Observed | None:
        """Return the fastest candidate within the budget, with no regard to other inputs."""
        return min(self.within_budget, key=lambda candidate: candidate.score, default=None)

    @cached_property
    def fruitless(self) -> int:
        """Return how many builds were sampled since the last clear gain or rejection."""
        since = takewhile(lambda e: not isinstance(e, Rejected), reversed(self.history.entries))
        tied = (c for c in self.accepted if CLEAR_GAIN * c.score <= self.accepted[0].score)
        best = min((candidate.trial.number for candidate in tied), default=math.inf)
        new = (e for e in since if isinstance(e, Trial) and not e.reused and e.number > best)
        return sum(entry.origin is Origin.SAMPLED for entry in new)

    @property
    def saved_policy_passes(self) -> bool:
        return any(candidate.trial.policy == self.setup.saved for candidate in self.within_budget)

    @cached_property
    def errors(self) -> ErrorModel:
        setup, utilisation = self.setup, self.acceptance.utilisation
        good = [
            (tried.point, tried.trial, utilisation(tried)) for tried in self.trials if tried.good
        ]
        return ErrorModel(setup.problem, setup.prior, setup.costs, self.tf32, good)

    @cached_property
    def failures(self) -> Failures:
        return isolate(self.setup.space, self.modelled, ~self._faulty)

    @cached_property
    def unrecognised(self) -> Array:
        """Return, by group and format, what was built but never got its narrow kernel."""
        space, one_hot = self.setup.space, np.eye(len(self.setup.space.formats), dtype=bool)
        asked, given = np.zeros((2, *space.allowed.shape), bool)
        for tried in (tried for tried in self.modelled if tried.trial.failure is None):
            asked |= one_hot[list(tried.point.choices)]
            given |= one_hot[list(space.as_built(tried.point, tried.trial).choices)]
        return asked & ~given

    @cached_property
    def repairs(self) -> Repairs:
        """Return the cures so far and the next test, by replaying each bisection on the trials."""
        space = self.setup.space
        done = Repairs((), np.zeros_like(space.allowed))
        started = {tried.trial.parent for tried in self.trials}
        order = [tried for tried in self.trials if tried.trial.key in started]
        for index in range(_MOST_REPAIRS):
            if index == len(order):
                order += [tried for tried in self._suspects(done) if tried not in order][:1]
            if index == len(order):
                break
            suspect = order[index]
            cure, next_test = self._bisect(suspect)
            if next_test is not None:
                return replace(done, next_test=next_test)
            if cure is not None:
                raised = done.miscompiled.copy()
                raised[list(cure.raised), [suspect.point.choices[g] for g in cure.raised]] = True
                done = Repairs((*suspect.point.barriers, *cure.barriers), raised)
        return done

    @cached_property
    def usable(self) -> Array:
        """Return, by group and format, what no trial or probe has ruled out."""
        space, usable = self.setup.space, narrowed(self._usable(self.repairs), self.unrecognised)
        needless = np.zeros_like(usable)
        needless[:, space.index["bf16"]] = usable[:, space.index["fp16"]]
        return narrowed(usable, needless)

    @cached_property
    def allowed(self) -> Array:
        """Return what is usable, less what is under suspicion and has been in no good engine."""
        space = self.setup.space
        risky = faults.mask(space, faults.risky_formats(space, self.modelled, self.best))
        raised = (t for t in self.modelled if t.good and t.trial.origin in _TARGETED)
        return narrowed(self.usable, risky & ~faults.choices_of(space, raised))

    @cached_property
    def retestable(self) -> Array:
        """Return what is usable or has a faulty format, less what has failed a retest."""
        space = self.setup.space
        fit = space.allowed & self.setup.prior.in_range & ~self.repairs.miscompiled
        failed = (t for t in self.modelled if t.trial.origin is Origin.RETEST and not t.good)
        proven = faults.choices_of(space, (tried for tried in self.modelled if tried.good))
        convicted = faults.choices_of(space, failed) & ~proven
        return np.asarray((self.usable | (self._faulty & fit)) & ~convicted)

    def is_promising(self, tried: Observed) -> bool:
        """Return whether rounding alone would leave the trial accepted, or nearly."""
        rng = np.random.default_rng(0)
        mean = self.errors.sample(0, rng)
        excess = self.errors.excess(as_array([tried.point]), tried.point.options.tf32, mean, rng)
        return bool(excess[0, 0] <= _NEARLY_ACCEPTED)

    @cached_property
    def _trials(self) -> list[Trial]:
        """Return the trials of the space's typing and formats, with any later fault."""
        space = self.setup.space
        return [self._faulted(t) for t in self.history.trials.values() if space.holds(t.policy)]

    def _faulted(self, trial: Trial) -> Trial:
        """Return `trial` with a fault from confirmation, but no figure from held-out samples."""
        checks, miss = self.setup.problem.checks, self.history.misses.get(trial.key)
        if unstable := self.history.exposure.unstable.get(trial.key):
            return trial.model_copy(update={"unstable": unstable})
        if miss is None or miss.used(checks) < math.inf:
            return trial
        if not miss.sound:
            return trial.model_copy(update={"failure": miss.failure, "unstable": miss.unstable})
        invalid = {checks[miss.shares(checks).index(math.inf)].label: None}
        update = {"fault": miss.fault, "errors": trial.errors | invalid, "rms": trial.rms | invalid}
        return trial.model_copy(update=update)

    @cached_property
    def _observed(self) -> list[Observed]:
        observed = []
        for trial in self._trials:
            place = self.setup.space.place(trial)
            wrong = not place.other_form and faults.is_miscompiled(
                self.setup, self.tf32, place.point, trial
            )
            observed.append(
                Observed(trial, place.point, place.permitted, place.stock, wrong, place.other_form)
            )
        return observed

    @cached_property
    def _faulty(self) -> Array:
        return self._alike_to_failed(faults.mask(self.setup.space, self.faulty_formats))

    def _alike_to_failed(self, suspect: Array) -> Array:
        """Narrow `suspect` choices to the groups that a bad engine had them in, and their like.

        Groups are alike if they have the same role and operator, and about the same modelled time.
        A choice that passed a retest is spared, unless a bad engine had no other suspect.
        """
        space, classes = self.setup.space, self.setup.costs.classes
        modelled = [tried for tried in self._observed if tried.is_modelled]
        passed = (t for t in modelled if t.good and t.trial.origin is Origin.RETEST)
        spared, failed = faults.choices_of(space, passed), np.zeros_like(suspect)
        for tried in (tried for tried in modelled if not tried.good):
            failed[classes, list(tried.point.choices)] = True
            had = suspect & faults.choices_of(space, [tried])
            if not (had & ~spared).any():
                spared &= ~had
        return np.asarray(suspect & failed[classes] & ~spared)

    def _usable(self, repairs: Repairs) -> Array:
        usable, overflows = self.setup.space.allowed, ~self.setup.prior.in_range
        for forbidden in (overflows, self._faulty, self.failures.unbuildable, repairs.miscompiled):
            usable = narrowed(usable, forbidden)
        return usable

    def _suspects(self, done: Repairs) -> Iterator[Observed]:
        """Yield the trials that a repair could turn into the best, fastest first."""
        checks, stuck = self.setup.problem.checks, self.history.relaxed and self.best is None
        to_beat = _WORTH_REPAIRING * (self.best.trial.cost or 0) if self.best else math.inf
        plain = (seed for seed in self.setup.seeds if seed.purpose is Purpose.PLAIN)
        calibrated = all(policy_key(seed.policy) in self.history.trials for seed in plain)
        repairs = Origin.BARRIERS, Origin.RAISED_REGION
        for candidate in sorted(self.candidates, key=lambda candidate: candidate.trial.cost or 0):
            if (
                candidate.miscompiled
                and candidate.trial.origin not in repairs
                and (candidate.trial.cost or 0) < to_beat
                and candidate.point.barriers == done.barriers
                and lies_in(candidate.point, self._usable(done))
                and (
                    (stuck and not self._outclassed(candidate))
                    or (calibrated and self.is_promising(candidate))
                )
            ):
                yield candidate
        if stuck and not self.within_budget:  # a fusion may round anew, even in fp32
            fp32 = (candidate for candidate in self.candidates if candidate.stock is Stock.FP32)
            yield from [
                candidate for candidate in fp32 if candidate.trial.used(checks) < _NEAR_MISS
            ][:1]

    def _outclassed(self, suspect: Observed) -> bool:
        """Return whether a sound candidate rounds far less in every check, and misses too."""

        def rounding(candidate: Observed) -> Array:
            return self.setup.prior.rms(
                candidate.point, self.tf32.applies(candidate.point.options.tf32)
            )

        good = (candidate for candidate in self.candidates if candidate.good)
        return any(
            (_FAR_LESS * rounding(candidate) < rounding(suspect)).all() for candidate in good
        )

    def _bisect(self, suspect: Observed) -> tuple[Cure | None, Proposal | None]:
        """Return the best cure so far, and the next build if the bisection is unfinished."""
        space, by_key = self.setup.space, {tried.trial.key: tried for tried in self.trials}
        untested: list[Proposal] = []

        def cured(origin: Origin, point: Point) -> bool:
            policy = space.policy(point)
            if (tested := by_key.get(policy_key(policy))) is None:
                untested.append(Proposal(policy, origin, parent=suspect.trial.key))
                raise Untested
            passes = tested.trial.used(self.setup.problem.checks) <= 1
            return passes or (suspect.miscompiled and tested.good)

        cure = repair(space, suspect.point, cured)
        spent = sum(tried.trial.parent == suspect.trial.key for tried in self.trials)
        return cure, untested[0] if untested and spent < _BUILDS_PER_REPAIR else None
