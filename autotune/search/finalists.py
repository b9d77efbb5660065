"""Which candidates get a closer look once the search has stopped, and in which order."""

from __future__ import annotations

from collections.abc import Sequence

from autotune.search.acquisition import TIMING_NOISE
from autotune.search.assessment import Assessment
from autotune.search.setting import Observed

FINALISTS = 3

_WITHIN_REACH = 1.15  # times the best latency


def finalists(now: Assessment, count: int = FINALISTS) -> list[Observed]:
    """The fastest few, the simplest that ties, and the fastest without barriers or quantisers.

    Where none is accepted, it is the one that comes closest while within the budget.
    """
    if now.best is None:
        return sorted(now.within_budget, key=lambda each: now.acceptance.load(each).max())[:1]

    def within(factor: float) -> list[Observed]:
        least = now.accepted[0].trial.cost or 0
        return [each for each in now.accepted if (each.trial.cost or 0) <= factor * least]

    found = within(_WITHIN_REACH)[:count]
    if count > 1:
        found.append(min(within(1 + TIMING_NOISE), key=_complexity))
        # A cost is only as good as its baseline's timing, but nothing makes a latency too short.
        found.append(min(now.accepted, key=lambda c: (c.trial.latency_ms or 0) * c.penalty))
    found += [each for each in now.accepted if not each.point.barriers][:1]
    found += [each for each in now.accepted if not each.trial.policy.calibration][:1]
    return list(dict.fromkeys(found))


def leader(now: Assessment, among: Sequence[Observed]) -> Observed:
    """The fastest when they were timed in turn. Within timing noise the simpler policy wins."""
    timings = [now.history.timings.get(each.trial.key) for each in among]
    scores = {each: each.score for each in among}
    if all(timings):
        scores = {c: t.median * c.penalty for c, t in zip(among, timings, strict=True) if t}
    noise = TIMING_NOISE if now.setting.space.traits.timed else 0
    tie = min(scores.values()) * (1 + noise)
    return min(among, key=lambda each: (max(scores[each], tie), _complexity(each)))


def closest(now: Assessment) -> Observed | None:
    """For a miss: the most accurate."""

    def rank(each: Observed) -> tuple[object, ...]:
        found = now.history.rejected.get(each.trial.key, each.trial)
        return not each.trial.sound, found.worst_first(now.setting.problem.checks)

    built = now.candidates or [each for each in now.trials if each.trial.failure is None]
    return min(built, key=rank, default=None)


def _complexity(each: Observed) -> tuple[int, ...]:
    policy = each.trial.policy
    options = policy.options.model_dump(exclude_defaults=True, exclude={"profile", "tf32"})
    exceptions = len(policy.layers) + len(policy.operators)
    return len(policy.barriers), bool(policy.calibration), exceptions, len(options)
