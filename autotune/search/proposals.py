"""The order in which the default sampler proposes policies, as a list of steps.

Each step yields its proposals, whether or not they have been built. It yields `None` where the
later steps must not run, such as when they depend on a build that has not ended.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from autotune.search import quantisation
from autotune.search.acquisition import Acquisition
from autotune.search.assessment import Assessment
from autotune.search.dominant import least_rounding, with_dominant_raised
from autotune.search.faults import role_tests
from autotune.search.history import Origin, Proposal
from autotune.search.leaner_forms import leaner_policies
from autotune.search.seeds import Purpose, Seed
from autotune.search.space import Point, Space, Stock, lies_in
from autotune.spec.policy import Policy, policy_key

Pending = Mapping[str, Policy]
"""What any process is building, by key."""
Step = Iterator[Proposal | None]


def propose(assessment: Assessment, pending: Pending, seed: int) -> Proposal | None:
    """Return the next policy to build, or None while nothing is worth a build."""
    steps = _Steps(assessment, pending, seed)
    in_order = chain(
        steps.stop_at_saved_policy(),
        steps.trim_rewrites(),
        steps.finish_once_settled(),
        steps.isolate_faulty_roles(),
        steps.repair_miscompilation(),
        steps.build_seeds(),
        steps.isolate_build_failures(),
        steps.retest_faulty_formats(),
        steps.maximise_expected_improvement(),
        steps.switch_options(),
    )
    return steps.first_new(in_order)


def propose_stock(assessment: Assessment, pending: Pending) -> Proposal | None:
    """Return the next of the seeds that the report needs, whichever sampler runs the search."""
    needed = (s for s in assessment.setup.seeds if _is_required(s) or s.purpose is Purpose.PLAIN)
    return _Steps(assessment, pending).first_new(needed)


def awaits_saved_policy(assessment: Assessment, pending: Pending) -> bool:
    """Return whether the user's policy is being built or has passed, so that no other is needed."""
    saved = assessment.setup.saved
    return saved is not None and (policy_key(saved) in pending or assessment.saved_policy_passes)


def _is_required(seed: Seed) -> bool:
    return seed.purpose is Purpose.SAVED_POLICY or seed.stock is not None


@dataclass(frozen=True)
class _Steps:
    assessment: Assessment
    pending: Pending
    random_seed: int = 0

    def first_new(self, proposals: Iterable[Proposal | None]) -> Proposal | None:
        """Return the first proposal that is neither built nor pending, unless a None precedes."""
        known = self.assessment.history.trials.keys() | self.pending.keys()
        return next((p for p in proposals if p is None or policy_key(p.policy) not in known), None)

    def stop_at_saved_policy(self) -> Step:
        if awaits_saved_policy(self.assessment, self.pending):
            yield None

    def trim_rewrites(self) -> Step:
        if self.assessment.history.trimming:
            yield from leaner_policies(self.assessment, self.pending.values())
            yield None

    def finish_once_settled(self) -> Step:
        """Once only quantising could gain more, build what the report and the rewrites need."""
        if not self._is_settled:
            return
        assessment, shown = self.assessment, {Stock.FP16, Stock.FP32, Stock.FLAG}
        if any(t.is_flag and t not in assessment.within_budget for t in assessment.trials):
            shown.add(Stock.TF32)  # It may then be the fastest stock build that passes.
        rewrites = {Purpose.CANONICAL}
        if not self._space.capabilities.builds_use_gpu:  # Such builds take minutes.
            rewrites.add(Purpose.REWRITE)
        for seed in assessment.setup.seeds:
            if seed.stock in shown or seed.purpose in rewrites:
                yield seed
        if not quantisation.usable(assessment, self._building)[:, self._space.is_quantised].any():
            yield None

    def isolate_faulty_roles(self) -> Step:
        """Find which kind of product a wrong result comes from, one build at a time."""
        assessment = self.assessment
        for point in role_tests(self._space, assessment.modelled, assessment.faulty_formats):
            proposal = self._proposal(point, Origin.BISECTION)
            yield proposal
            if self._is_pending(proposal):
                yield None

    def repair_miscompilation(self) -> Step:
        if (test := self.assessment.repairs.next_test) is not None:
            yield test
            yield None

    def build_seeds(self) -> Step:
        """Build the seeds that are not ruled out, and wait for them, since the models need them."""
        assessment, space = self.assessment, self._space
        seeds = list(quantisation.seeds(assessment)) if self._is_settled else assessment.setup.seeds
        proposals = [proposal for seed in seeds for proposal in self._from_seed(seed)]
        yield from proposals
        nothing_built = all(tried.trial.failure for tried in assessment.modelled)
        if any(map(self._is_pending, [*seeds, *proposals])) or not space.groups or nothing_built:
            yield None

    def _from_seed(self, seed: Seed) -> Iterator[Proposal]:
        """Yield the seed if it may still win or is needed, and what follows from a wide one."""
        assessment, setup = self.assessment, self.assessment.setup
        point, best = self._space.point(seed.policy), assessment.best
        to_beat = setup.costs.relative(best.point) if best and not best.is_flag else math.inf
        is_too_slow = seed.purpose is Purpose.FORMAT and setup.costs.relative(point) > to_beat
        if _is_required(seed) or (lies_in(point, assessment.allowed) and not is_too_slow):
            yield seed
        if seed.purpose is Purpose.WIDE and lies_in(point, assessment.usable):
            raised = with_dominant_raised(setup, point, assessment.usable)
            if setup.costs.relative(raised) < to_beat:
                yield self._proposal(raised, Origin.DOMINANT_RAISED)

    def isolate_build_failures(self) -> Step:
        """Bisect a failed build, and replace an fp16 seed that failed by one that can be built."""
        assessment, space = self.assessment, self._space
        for failed, halfway in assessment.failures.next_tests:
            if failed.trial.origin is not Origin.SEED or assessment.is_promising(failed):
                yield self._proposal(halfway, Origin.BISECTION)
                yield None
        if assessment.failures.unbuildable[:, space.index["fp16"]].any():
            point = space.uniform("fp16", "fp16", space.usual_options, assessment.allowed)
            yield Proposal(space.policy(point), Origin.SEED, "fp16 where it builds")

    def retest_faulty_formats(self) -> Step:
        """While nothing is accurate enough, raise the dominant layers of the most accurate trial.

        A format that failed in many layers at once may well be sound in these few. Only they
        change, so the result tells, and the next retest takes the next layers or the next format.
        """
        assessment, setup = self.assessment, self.assessment.setup
        good = [tried.point for tried in assessment.candidates if tried.good]
        is_accurate = any(map(assessment.acceptance.keeps_aim, assessment.candidates))
        if assessment.faulty_formats and good and not is_accurate:
            point = with_dominant_raised(setup, least_rounding(setup, good), assessment.retestable)
            retest = self._proposal(point, Origin.RETEST)
            yield retest
            if self._is_pending(retest):
                yield None

    def maximise_expected_improvement(self) -> Step:
        """Sample mixed policies. While none is accepted, try the most accurate one too.

        It comes first if a trial is within the budget, to tell whether the aim can be kept at all.
        """
        assessment, pending = self.assessment, self.pending
        rng = np.random.default_rng([self.random_seed, len(assessment.trials), len(pending)])
        acquisition = Acquisition(assessment, self._building, rng)
        is_tried = any(tried.trial.origin is Origin.MOST_ACCURATE for tried in assessment.trials)
        if assessment.best is None and assessment.within_budget and not pending and not is_tried:
            yield self._proposal(acquisition.most_accurate(), Origin.MOST_ACCURATE)
        for point in acquisition.ranked():
            yield self._proposal(point, Origin.SAMPLED)
        if assessment.best is None:
            yield self._proposal(acquisition.most_accurate(), Origin.MOST_ACCURATE)

    def switch_options(self) -> Step:
        """Switch each build option once, on the best choices, as it hardly changes the error."""
        space, best = self._space, self.assessment.best
        if best is None or (self._is_settled and not space.quantises(best.point)):
            return
        if any(point.choices != best.point.choices for point in self._building):
            return
        sampled = (t for t in self.assessment.trials if t.trial.origin is not Origin.SEED)
        tried_options = [tried.point.options for tried in sampled]
        for change in space.alternatives:
            if change in space.early_alternatives:
                continue
            if _has(best.point.options, change):
                change = {name: getattr(space.base, name) for name in change}
            if not any(_has(options, change) for options in tried_options):
                switched = replace(best.point, options=best.point.options.changed(change))
                yield self._proposal(switched, Origin.SAMPLED)

    @property
    def _space(self) -> Space:
        return self.assessment.setup.space

    @cached_property
    def _is_settled(self) -> bool:
        return quantisation.is_settled(self.assessment)

    @cached_property
    def _building(self) -> Sequence[Point]:
        return [self._space.point(policy) for policy in self.pending.values()]

    def _is_pending(self, proposal: Proposal) -> bool:
        return policy_key(proposal.policy) in self.pending

    def _proposal(self, point: Point, origin: Origin) -> Proposal:
        return Proposal(self._space.policy(point), origin)


def _has(options: object, change: Mapping[str, object]) -> bool:
    return all(getattr(options, name) == value for name, value in change.items())
