"""Which candidates get a closer look once the search has stopped, and in which order."""

from __future__ import annotations

from collections.abc import Sequence

from autotune.search.acquisition import TIMING_NOISE
from autotune.search.assessment import Assessment
from autotune.search.setup import Observed

FINALISTS = 3

_WITHIN_REACH = 1.15  # times the best latency


def finalists(
    assessment: Assessment, count: int = FINALISTS, *, hurried: bool = False
) -> list[Observed]:
    """Return the fastest few, the simplest that ties, and the fastest plain ones.

    Where none is accepted, it is the one that comes closest while within the budget. A `hurried`
    search takes no chances on those that are like a rejected one.
    """
    acceptance = assessment.acceptance
    ranked = assessment.accepted if hurried else assessment.contenders
    if not ranked:
        safety = {
            c: (acceptance.overflows(c), acceptance.utilisation(c).max())
            for c in assessment.within_budget
        }
        return sorted(safety, key=safety.__getitem__)[:1]

    def within(factor: float) -> list[Observed]:
        least = ranked[0].trial.cost or 0
        return [candidate for candidate in ranked if (candidate.trial.cost or 0) <= factor * least]

    few = within(_WITHIN_REACH)[:count]
    if count > 1:
        few.append(min(within(1 + TIMING_NOISE), key=_complexity))
        # A cost is only as good as its baseline's timing, but nothing makes a latency too short.
        few.append(min(ranked, key=lambda c: (c.trial.latency_ms or 0) * c.penalty))
    few += [candidate for candidate in ranked if not candidate.point.barriers][:1]
    few += [candidate for candidate in ranked if not candidate.trial.policy.calibration][:1]
    return list(dict.fromkeys(few))


def rivals(assessment: Assessment) -> list[Observed]:
    """Return the trials that the report sets beside the winner."""
    shown = (t for t in assessment.trials if t.trial.sound and (t.permitted or t.is_flag))
    return [tried for tried in shown if tried.stock or tried is assessment.fastest_feasible]


def faster_than(assessment: Assessment, winner: Observed) -> list[Observed]:
    """Return the fastest few that clearly beat the winner, and have not yet missed the budget."""

    def is_faster(candidate: Observed) -> bool:
        own, other = (assessment.history.timings.get(c.trial.key) for c in (candidate, winner))
        ratio = (
            candidate.penalty / winner.penalty * own.median / other.median if own and other else 0
        )
        return (ratio or candidate.score / winner.score) < 1 - TIMING_NOISE

    hopeful = (
        c
        for c in assessment.within_budget
        if winner.score and not assessment.acceptance.overflows(c)
    )
    return sorted(filter(is_faster, hopeful), key=lambda candidate: candidate.score)[:FINALISTS]


def leader(assessment: Assessment, among: Sequence[Observed]) -> Observed:
    """Return the fastest when timed in turn. Within timing noise the simpler policy wins."""
    timings = [assessment.history.timings.get(finalist.trial.key) for finalist in among]
    scores = {finalist: finalist.score for finalist in among}
    if all(timings):
        scores = {c: t.median * c.penalty for c, t in zip(among, timings, strict=True) if t}
    noise = TIMING_NOISE if assessment.setup.space.traits.timed else 0
    tie = min(scores.values()) * (1 + noise)
    return min(among, key=lambda finalist: (max(scores[finalist], tie), _complexity(finalist)))


def closest(assessment: Assessment) -> Observed | None:
    """Return the most accurate trial, which is reported when none meets the budget."""

    def rank(tried: Observed) -> tuple[object, ...]:
        latest = assessment.history.rejected.get(tried.trial.key, tried.trial)
        return not tried.trial.sound, latest.worst_first(assessment.setup.problem.checks)

    built = assessment.candidates or [
        tried for tried in assessment.trials if tried.trial.failure is None
    ]
    return min(built, key=rank, default=None)


def _complexity(candidate: Observed) -> tuple[int, ...]:
    policy = candidate.trial.policy
    options = policy.options.model_dump(
        exclude_defaults=True, exclude={"profile", "profiles", "tf32"}
    )
    exceptions = len(policy.layers) + len(policy.operators)
    return len(policy.barriers), bool(policy.calibration), exceptions, len(options)
