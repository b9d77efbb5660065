"""How much of the budget a candidate must leave, on made-up trials."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from autotune import Policy
from autotune.budget import Budget, Check
from autotune.search.acceptance import acceptance_for
from autotune.search.history import History, Origin, Relaxed, Trial
from autotune.search.setting import Observed
from autotune.search.space import Point, Stock

CHECKS = (Check("y", "y", 1.0),)


def trial(error, rms, stock=None, cost=1.0, tail=1.0):
    policy = Policy(default="fp32", barriers=(f"{stock} {error} {rms}",))
    found = {"errors": {"y": error}, "rms": {"y": rms}, "cost": cost}
    measured = Trial(policy=policy, origin=Origin.SAMPLED, label="", **found)
    return Observed(measured, None, Point((), policy.options), True, stock, False, np.array([tail]))


def validated(candidate, error, rms):
    update = {"errors": {"y": error}, "rms": {"y": rms}}
    return replace(candidate, validated=candidate.trial.model_copy(update=update))


def margin_over(candidates, asked=None, relaxed=True):
    problem = SimpleNamespace(
        checks=CHECKS,
        budget=Budget.parse(1.0),
        smooth=np.array([True]),
        expected=[{"y": np.ones(1)}],
    )
    history = History((*(each.trial for each in candidates), Relaxed(relaxed)))
    setting = SimpleNamespace(problem=problem, margin=asked, saved=None)
    return acceptance_for(setting, history, candidates)


def aim_of(candidate, margin):
    """For one whose largest error is the usual for its RMS."""
    return candidate.trial.used(CHECKS) / margin.load(candidate).item()


@pytest.mark.parametrize(("crest", "aim"), [(4, 0.7), (7, 0.7), (56, 0.46), (1000, 0.3)])
def test_a_longer_tail_lowers_the_aim(crest, aim):
    only = trial(0.5, 0.5 / crest)
    assert aim_of(only, margin_over([only])) == pytest.approx(aim, abs=0.005)


def test_a_candidate_that_cuts_the_tail_needs_less_margin():
    plain, cut = trial(0.56, 0.01), trial(0.07, 0.01, tail=1 / 8)
    margin = margin_over([plain, cut])
    assert [aim_of(plain, margin), aim_of(cut, margin)] == pytest.approx([0.46, 0.7], abs=0.005)


def test_luck_counts_for_half_unless_the_user_names_a_margin():
    usual = [trial(0.9 + i / 100, 0.15) for i in range(3)]
    lucky = trial(0.6, 0.15)
    assert not margin_over([*usual, lucky]).accepts(lucky)
    assert margin_over([*usual, lucky], asked=0.3).accepts(lucky)

    usual = [trial(0.5 + i / 100, 0.1) for i in range(3)]
    unlucky = trial(0.8, 0.1)
    assert margin_over([*usual, unlucky]).accepts(unlucky)
    assert not margin_over([*usual, unlucky], asked=0.3).accepts(unlucky)


def test_whatever_is_as_accurate_as_a_passing_stock_policy_needs_no_margin():
    stock, alike, lucky = trial(0.9, 0.1, Stock.FP32, 3), trial(0.95, 0.1), trial(0.85, 0.15)
    margin = margin_over([stock, alike, lucky])
    assert [margin.accepts(each) for each in (stock, alike, lucky)] == [True, True, False]
    alike = validated(alike, 1.01, 0.1)
    assert not margin_over([stock, alike]).accepts(alike)


def test_a_stock_policy_without_margin_sets_the_bar_only_as_a_last_resort():
    stock, alike = trial(0.9, 0.1, Stock.FP32, 3), trial(0.95, 0.1)
    assert not margin_over([stock, alike], relaxed=False).accepts(alike)
    assert not margin_over([stock, alike, trial(0.3, 0.03, cost=2.5)]).accepts(alike)
    assert margin_over([stock, alike, trial(0.3, 0.03, cost=3.5)]).accepts(alike)


def test_a_stock_policy_with_the_margin_sets_the_bar_at_once():
    stock, alike = trial(0.66, 0.1, Stock.FP32, 3), trial(0.75, 0.1)
    assert not margin_over([alike]).accepts(alike)
    assert margin_over([stock, alike], relaxed=False).accepts(alike)


def test_twice_a_stock_policys_largest_error_is_not_as_accurate_whatever_the_rms():
    stock, worse = trial(0.4, 0.01, Stock.FP32, 3), trial(0.8, 0.01)
    assert not margin_over([stock, worse]).accepts(worse)


def test_a_low_rms_is_no_excuse_for_rounding_the_groups_of_the_largest_error():
    stock, heedless = trial(0.9, 0.1, Stock.FP32, 3), trial(0.85, 0.1)
    assert margin_over([stock, heedless]).accepts(heedless)
    heedless = trial(0.85, 0.1, tail=2.0)
    assert not margin_over([stock, heedless]).accepts(heedless)


def test_one_finalist_of_several_cannot_get_through_on_luck_with_the_held_out_samples():
    finalists = [trial(0.38 + i / 100, 0.01) for i in range(3)]
    lucky, *easy = (validated(each, 0.3, 0.01) for each in finalists)
    assert margin_over([lucky, *easy]).accepts(lucky)
    hard = [validated(each, 0.99, 0.01) for each in finalists[1:]]
    assert not margin_over([lucky, *hard]).accepts(lucky)


def test_harder_held_out_samples_count_against_the_untried_too():
    tried, untried, safe = trial(0.5, 0.1), trial(0.51, 0.1), trial(0.25, 0.05)
    assert margin_over([tried, untried, safe]).accepts(untried)
    tried = validated(tried, 1.0, 0.2)
    margin = margin_over([tried, untried, safe])
    assert [margin.accepts(each) for each in (tried, untried, safe)] == [False, False, True]
