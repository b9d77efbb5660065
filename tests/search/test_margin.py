"""How much of the budget a candidate must leave, on made-up trials."""

from types import SimpleNamespace

import numpy as np
import pytest

from autotune import Policy
from autotune.budget import Budget, Check
from autotune.search.margin import Margin
from autotune.search.records import Record


def trial(error, rms, label="mix", cost=1.0):
    policy = Policy(default="fp32", barriers=(f"{label} {error} {rms}",))
    return Record(label=label, policy=policy, errors={"y": error}, rms={"y": rms}, cost=cost)


def margin_over(trials, asked=None, held_out=(), tails=None, last_resort=True):
    checks = (Check("y", "y", 1.0),)
    problem = SimpleNamespace(checks=checks, budget=Budget.parse(1.0), smooth=np.array([True]))
    tails = tails or {}
    margin = Margin(problem, asked, lambda r: np.array([tails.get(r.key, 1.0)]))
    margin.held_out = {record.key: found for record, found in held_out}
    margin.last_resort = last_resort
    margin.update(trials)
    return margin


@pytest.mark.parametrize(("crest", "aim"), [(4, 0.7), (7, 0.7), (56, 0.46), (1000, 0.3)])
def test_a_longer_tail_lowers_the_aim(crest, aim):
    only = trial(0.5, 0.5 / crest)
    assert margin_over([only]).aims(only) == pytest.approx([aim], abs=0.005)


def test_a_candidate_that_cuts_the_tail_needs_less_margin():
    plain, cut = trial(0.56, 0.01), trial(0.07, 0.01)
    margin = margin_over([plain, cut], tails={cut.key: 1 / 8})
    assert [*margin.aims(plain), *margin.aims(cut)] == pytest.approx([0.46, 0.7], abs=0.005)


def test_luck_counts_for_half_unless_the_user_names_a_margin():
    usual = [trial(0.9 + i / 100, 0.15) for i in range(3)]
    lucky = trial(0.6, 0.15)
    assert not margin_over([*usual, lucky]).is_met(lucky)
    assert margin_over([*usual, lucky], asked=0.3).is_met(lucky)

    usual = [trial(0.5 + i / 100, 0.1) for i in range(3)]
    unlucky = trial(0.8, 0.1)
    assert margin_over([*usual, unlucky]).is_met(unlucky)
    assert not margin_over([*usual, unlucky], asked=0.3).is_met(unlucky)


def test_whatever_is_as_accurate_as_a_passing_stock_policy_needs_no_margin():
    stock, alike, lucky = trial(0.9, 0.1, "fp32", 3), trial(0.95, 0.1), trial(0.85, 0.15)
    margin = margin_over([stock, alike, lucky])
    assert [margin.is_met(each) for each in (stock, alike, lucky)] == [True, True, False]
    margin = margin_over([stock, alike], held_out=[(alike, trial(1.01, 0.1))])
    assert not margin.is_met(alike)


def test_a_stock_policy_without_margin_sets_the_bar_only_as_a_last_resort():
    stock, alike = trial(0.9, 0.1, "fp32", 3), trial(0.95, 0.1)
    assert not margin_over([stock, alike], last_resort=False).is_met(alike)
    assert not margin_over([stock, alike, trial(0.3, 0.03, cost=2.5)]).is_met(alike)
    assert margin_over([stock, alike, trial(0.3, 0.03, cost=3.5)]).is_met(alike)


def test_a_stock_policy_with_the_margin_sets_the_bar_at_once():
    stock, alike = trial(0.66, 0.1, "fp32", 3), trial(0.75, 0.1)
    assert not margin_over([alike]).is_met(alike)
    assert margin_over([stock, alike], last_resort=False).is_met(alike)


def test_twice_a_stock_policys_largest_error_is_not_as_accurate_whatever_the_rms():
    stock, worse = trial(0.4, 0.01, "fp32", 3), trial(0.8, 0.01)
    assert not margin_over([stock, worse]).is_met(worse)


def test_a_low_rms_is_no_excuse_for_rounding_the_groups_of_the_largest_error():
    stock, heedless = trial(0.9, 0.1, "fp32", 3), trial(0.85, 0.1)
    assert margin_over([stock, heedless]).is_met(heedless)
    assert not margin_over([stock, heedless], tails={heedless.key: 2.0}).is_met(heedless)


def test_one_finalist_of_several_cannot_get_through_on_luck_with_the_held_out_samples():
    finalists = [trial(0.38 + i / 100, 0.01) for i in range(3)]
    lucky, *others = finalists
    easy = [(each, trial(0.3, 0.01)) for each in finalists]
    assert margin_over(finalists, held_out=easy).is_met(lucky)
    hard = [(each, trial(0.99, 0.01)) for each in others]
    assert not margin_over(finalists, held_out=easy[:1] + hard).is_met(lucky)


def test_harder_held_out_samples_count_against_the_untried_too():
    tried, untried, safe = trial(0.5, 0.1), trial(0.51, 0.1), trial(0.25, 0.05)
    assert margin_over([tried, untried, safe]).is_met(untried)
    margin = margin_over([tried, untried, safe], held_out=[(tried, trial(1.0, 0.2))])
    assert [margin.is_met(each) for each in (tried, untried, safe)] == [False, False, True]
