"""How much of the budget a candidate must leave, on made-up trials."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from autotune import Policy
from autotune.evaluate.holdout.independent_items import Items, largest
from autotune.search.acceptance import Acceptance
from autotune.search.history import History, Origin, Rejected, Relaxed, Trial
from autotune.search.setup import Observed, Setup
from autotune.search.space import Point, Stock
from autotune.search.tail import default_risk, quantile, tail_index
from autotune.spec.budget import Budget, Check
from autotune.spec.task import Score

ITEMS = 100


def pareto(worst, index, items=ITEMS):
    """Evenly spaced quantiles, from the largest down."""
    return worst * np.arange(1, items + 1) ** -index


def trial(error, index=0.1, stock=None, cost=1.0, origin=Origin.SAMPLED, rms=None):
    policy = Policy(default="fp32", barriers=(f"{stock} {error} {index}",))
    found = {"errors": {"y": error}, "tails": {"y": largest(pareto(error, index))}, "cost": cost}
    measured = Trial(policy=policy, origin=origin, label="", rms={"y": rms}, **found)
    return Observed(measured, Point((), policy.options), True, stock, False)


def over(candidates, *entries, metric="abs", limit=1.0, steering=(), **asked):
    budget = Budget.parse(limit, metric)
    problem = SimpleNamespace(
        checks=(Check("y", "y", limit, metric=budget.metric, steering=steering),),
        floating=[True],
        row_counts=[10 * ITEMS],
        items=Items(True, {0: range(ITEMS)}, searched=[0]),
    )
    history = History((*(candidate.trial for candidate in candidates), *entries))
    return Acceptance(Setup(problem, None, None, **asked), history, candidates)


def accepted(candidates, *entries, **options):
    return list(map(over(candidates, *entries, **options).accepts, candidates))


@pytest.mark.parametrize("index", [0.1, 0.3, 0.6])
@pytest.mark.parametrize("items", [50, 1000])
def test_no_more_than_about_the_risk_exceeds_the_quantile_of_a_pareto_tail(index, items):
    rng, risk = np.random.default_rng(0), default_risk(items)
    tails = [largest(rng.random(items) ** -index) for _ in range(400)]
    levels = np.array([quantile(tail, items, tail_index([tail]), risk) for tail in tails])
    assert risk / 4 < np.mean(levels ** (-1 / index)) < 1.5 * risk


def test_a_longer_tail_needs_more_room():
    assert accepted([trial(0.6, index=0.1)]) == [True]
    assert accepted([trial(0.6, index=0.5)]) == [False]


def test_a_largest_error_counts_for_less_than_the_rms_error_of_similar_engines():
    usual = [trial(0.7 + i / 100, rms=0.1 + i / 1000) for i in range(4)]
    lucky, unlucky = trial(0.6, rms=0.15), trial(0.9, rms=0.09)
    assert accepted([lucky]) + accepted([unlucky]) == [True, False]
    assert accepted([lucky, unlucky, *usual])[:2] == [False, True]


def test_engines_with_far_other_rms_errors_say_nothing_of_a_candidate():
    far = [trial(0.05 + i / 1000, rms=0.001 + i / 1e5) for i in range(4)]
    assert accepted([trial(0.6, rms=0.15), *far])[0]


def test_a_lower_risk_needs_more_room():
    assert accepted([trial(0.6, index=0.2)], risk=0.005) == [True]
    assert accepted([trial(0.6, index=0.2)], risk=1e-5) == [False]


def test_one_outlier_counts_though_the_rest_lie_far_below_it():
    assert quantile([0.9, *pareto(0.1, 0.05, 11)], ITEMS, 0.1, 0.002) > 0.9


def test_errors_that_spread_over_decades_still_leave_a_usable_aim():
    tail = largest(pareto(1, 3.0))
    assert 1 < quantile(tail, ITEMS, tail_index([tail]), 0.002) < 10


def test_no_risk_accepts_what_misses_the_budget():
    assert accepted([trial(1.01)], risk=0.5) == [False]


def test_a_margin_is_taken_literally_even_for_a_stock_policy():
    candidates = [trial(0.69, index=0.9), trial(0.71, index=0), trial(0.9, stock=Stock.FP32)]
    assert accepted(candidates, margin=0.3) == [True, False, False]


def test_a_stock_policy_sets_the_bar_only_as_a_last_resort():
    stock, alike, worse = trial(0.9, stock=Stock.FP32, cost=3), trial(0.95), trial(0.995)
    assert accepted([stock, alike, worse]) == [True, False, False]
    assert accepted([stock, alike, worse], Relaxed()) == [True, True, False]
    assert accepted([stock, alike, trial(0.3, cost=2.5)], Relaxed()) == [True, False, True]
    assert accepted([stock, alike, trial(0.3, cost=3.5)], Relaxed()) == [True, True, True]


def test_where_even_the_most_accurate_policy_misses_the_aim_it_sets_the_bar():
    exact = trial(0.9, cost=3, origin=Origin.MOST_ACCURATE)
    alike, worse = trial(0.95), trial(0.995)
    assert accepted([exact, alike, worse]) == [True, True, False]
    assert accepted([exact, alike, trial(0.3, cost=2.5)]) == [False, False, True]
    assert (
        accepted([exact, alike], risk=0.002) == accepted([exact, alike], margin=0.2) == [False] * 2
    )


def test_a_miss_on_held_out_items_counts_against_the_untried_too():
    tried, untried, safe = trial(0.6), trial(0.59), trial(0.2)
    assert accepted([tried, untried, safe]) == [True, True, True]
    missed = Rejected(tried.trial.model_copy(update={"errors": {"y": 1.9}}))
    assert accepted([tried, untried, safe], missed) == [False, False, True]


def test_a_miss_on_held_out_items_lowers_the_bar_that_the_most_accurate_policy_set():
    exact = trial(0.7, index=0.7, cost=3, origin=Origin.MOST_ACCURATE)
    tried, alike = trial(0.81, index=1.2), trial(0.8, index=1.2)
    assert accepted([exact, tried, alike]) == [True, True, True]
    missed = Rejected(tried.trial.model_copy(update={"errors": {"y": 1.4}}))
    assert accepted([exact, tried, alike], missed) == [True, False, False]


def test_a_narrow_miss_on_held_out_items_lowers_the_aim_only_a_little():
    tried, alike, safer = trial(0.65), trial(0.585), trial(0.52)
    missed = Rejected(tried.trial.model_copy(update={"errors": {"y": 1.05}}))
    assert accepted([tried, alike, safer], missed) == [False, False, True]


def test_a_rate_leaves_two_standard_errors():
    """On 1,000 rows, 4% has a standard error of about 0.6%."""
    assert accepted([trial(0.035), trial(0.04)], metric="top1", limit=0.05) == [True, False]


def test_a_tasks_drop_is_accepted_by_its_interval_unless_there_is_none():
    def scored(drop, high):
        figures = {"original": 1, "score": 1 - drop, "drop": drop, "interval": (-high, high)}
        task, candidate = Score(name="accuracy", label="y", items=ITEMS, **figures), trial(drop)
        return replace(candidate, trial=candidate.trial.model_copy(update={"task": task}))

    candidates = [scored(0.01, 0.015), scored(0.011, 0.025), scored(0, 0.025)]
    assert accepted(candidates, limit=0.02, steering=("y",)) == [True, False, True]


def test_with_many_items_half_of_the_budget_is_enough_for_any_tail():
    candidates = [trial(0.5, index=0.7), trial(0.51, index=0.7)]
    assert accepted(candidates) == [True, False]
    assert accepted(candidates, risk=0.002) == [False, False]


def test_half_of_the_budget_is_still_enough_after_a_finalist_missed():
    first, second = trial(0.4), trial(0.45)
    miss = Rejected(first.trial.model_copy(update={"errors": {"y": 8.0}}))
    assert accepted([first, second], miss) == [False, True]


def test_a_faster_mix_that_is_about_as_accurate_as_a_stock_build_is_accepted():
    stock = trial(0.7, stock=Stock.TF32, cost=3.0)
    mixes = [trial(0.76, index=0.6), trial(0.8, index=0.6)]
    assert accepted([stock, *mixes], Relaxed()) == [True, True, False]
