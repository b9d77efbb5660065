"""The account of a search: its history, its baselines, its front and its bound."""

from __future__ import annotations

import math
from collections.abc import Collection

from autotune.evaluate.candidates import candidate
from autotune.evaluate.holdout import seen_samples
from autotune.evaluate.holdout.bound import CONFIDENCE, chance_left, items_needed, upper_bound
from autotune.search.confirmation import Outcome
from autotune.search.history import Trial
from autotune.search.limits import BuildLimit
from autotune.search.reasons import layer_summaries
from autotune.search.space import Space, Stock
from autotune.search.tail import DEFAULT_RISK
from autotune.spec.account import Account
from autotune.spec.pareto import pareto_front
from autotune.spec.policy import Exposure, policy_key
from autotune.spec.summary import Candidate, Unseen


def account(outcome: Outcome, inherited: Collection[str], limit: BuildLimit) -> Account:
    """Return how the search chose its winner. The `inherited` keys count as reused."""
    assessment, chosen = outcome.final, outcome.trial
    judged = {
        **assessment.history.trials,
        **{tried.trial.key: tried.trial for tried in assessment.trials},
    }
    judged |= {**assessment.history.rejected, **outcome.faster}
    trials = {key: t.with_timing(assessment.history.timings.get(key)) for key, t in judged.items()}
    history = {key: _listed(outcome, t) for key, t in {**trials, chosen.key: chosen}.items()}
    history |= {key: history[key].model_copy(update={"reused": True}) for key in inherited}
    slowest_first = sorted(assessment.trials, key=lambda tried: -(tried.trial.cost or math.inf))
    baselines = {
        tried.stock: history[tried.trial.key] for tried in slowest_first
    }  # the best layout
    plain = [
        tried
        for tried in (*assessment.accepted, *assessment.within_budget)
        if not tried.point.barriers
    ]
    winner = history[chosen.key]
    # An engine is timed again when it is checked, and may then turn out to be no faster.
    passing = (
        row
        for row in (history[key] for key in outcome.faster)
        if row.status == "met" and (row.latency_ms or 0) < (winner.latency_ms or math.inf)
    )
    return Account(
        winner=winner,
        fastest_passing=next(passing, None),
        unseen=_unseen(outcome),
        history=tuple(history.values()),
        baselines={stock.value: baselines[stock] for stock in Stock if stock in baselines},
        without_barriers=history[plain[0].trial.key] if plain and chosen.policy.barriers else None,
        front=_front([history[tried.trial.key] for tried in assessment.candidates]),
        trials=assessment.history.builds - len(inherited),
        stop=outcome.stop,
        noise_floor=assessment.setup.sensitivity.noise_floor,
        layers=tuple(layer_summaries(outcome)),
        trial_limit=limit(assessment) - len(inherited),
    )


def exposure_of(outcome: Outcome) -> Exposure:
    """Return what a later search that starts from the outcome's policy must allow for."""
    assessment = outcome.final
    trials = assessment.history.trials
    unstable = {key: trial.unstable for key, trial in trials.items() if trial.unstable}
    own = seen_samples.of_search(assessment.setup.problem).model_copy(update={"unstable": unstable})
    return seen_samples.merged([own, assessment.history.exposure])


def _unseen(outcome: Outcome) -> Unseen | None:
    """Return the bound on other inputs, where one can be stated."""
    assessment, setup = outcome.final, outcome.final.setup
    items, exposed = setup.problem.items, assessment.history.exposure
    if not outcome.met or outcome.confirmed is None or setup.problem.data.kind != "real":
        return None
    if exposed.searched is None:
        return None
    if setup.problem.state.fed or not setup.problem.error_checks:
        return None  # steps are not independent, and a task sets no limit on one item
    count = items.count_in(seen_samples.still_unseen(setup.problem, exposed))
    exceeded = min(outcome.confirmed.exceeded, count)
    chance = chance_left(rejection.share for rejection in exposed.rejections)
    target = setup.risk or DEFAULT_RISK
    return Unseen(
        item="row" if items.rows else "sample",
        items=count,
        exceeded=exceeded,
        confidence=CONFIDENCE,
        bound=upper_bound(exceeded, count, chance),
        rejected=len(exposed.rejections),
        risk=assessment.acceptance.risk,
        target=target,
        items_needed=items_needed(target),
    )


def _listed(outcome: Outcome, trial: Trial) -> Candidate:
    """Return the trial as a row of the report's history."""
    setup = outcome.final.setup
    # The first release stored a stock policy's name for a seed that pins had changed.
    labels = {
        policy_key(seed.policy): seed.label for seed in setup.seeds if trial.origin is seed.origin
    }
    label = labels.get(trial.key) or trial.label
    own = trial.model_dump(include={"number", "cost", "reused"})
    own["stock"] = _is_stock(setup.space, trial)
    own["unconfirmed"] = not _saw_every_sample(outcome, trial)
    return candidate(setup.problem, trial, label).model_copy(update=own)


def _saw_every_sample(outcome: Outcome, trial: Trial) -> bool:
    problem = outcome.final.setup.problem
    if trial.key in outcome.final.history.rejected or trial.key in outcome.faster:
        return True
    is_confirmed = trial.key == outcome.trial.key and outcome.confirmed is not None
    return is_confirmed or problem.data.held_out + problem.spare == 0


def _is_stock(space: Space, trial: Trial) -> bool:
    """Return whether the runtime builds the same without autotune's constraints and safeguards."""
    stock = space.place(trial).stock
    if stock is Stock.FP16:
        return trial.safeguards == {} and not space.capabilities.fp16_flag
    return stock is not None


def _front(candidates: list[Candidate]) -> tuple[int, ...]:
    front = pareto_front(candidates, lambda row: (row.cost or 0, row.budget_used))
    return tuple(row.number for row in front)
