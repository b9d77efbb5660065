"""The search turns to matrix products where wide convolutions are faulty. The fault is injected."""

from dataclasses import replace

import nets
import numpy as np
import pytest
from miscompiling import Miscompiler
from searching import opened

import autotune
from autotune.search.assessment import Assessment
from autotune.search.history import History, Origin, Trial
from autotune.search.loop import Controls, Search

rng = np.random.default_rng(0)
MODEL = nets.net(
    """g (float[4, 8, 6, 6] x) => (float[4, 8, 4, 4] y) {
        a = Conv(x, k0) active = Tanh(a) y = Conv(active, k1) }""",
    k0=nets.normal(rng, 8, 8, 1, 1) / 3,
    k1=nets.normal(rng, 8, 8, 3, 3) / 8,
)


def has_wide_convolution(built):
    return any(n.op_type == "Conv" and not built.is_fp16(name) for name, n in built.nodes.items())


def has_composite_convolution(built):
    composite = (n for name, n in built.nodes.items() if name.endswith("correction"))
    return any(node.op_type == "Conv" for node in composite)


def tuned(folder, policy=None, **faults):
    rig = Miscompiler(folder / "diary", runtime="tensorrt", **faults)
    options = {
        "jobs": 1,
        "backend": rig,
        "storage": folder / "study.journal",
        "from_policy": policy,
    }
    return autotune.tune(MODEL, 1e-4, data=nets.samples_for(MODEL, 8), **options)


def statuses(result):
    return [trial["status"] for trial in result.to_dict()["history"]]


@pytest.fixture(scope="module")
def unstable(tmp_path_factory):
    folder = tmp_path_factory.mktemp("convolutions")
    return folder, tuned(folder, unstable=has_wide_convolution)


def test_a_budget_that_only_unstable_convolutions_would_meet_is_met(unstable):
    _, result = unstable
    assert result.policy.options.rewrites == {"multiply_windows": True}
    assert any("as matrix products" in warning for warning in result.to_dict()["warnings"])


def test_only_the_stock_builds_still_have_the_faulty_kernels(unstable):
    history = unstable[1].to_dict()["history"]
    failed = {trial["label"] for trial in history if trial["status"] == "unstable"}
    assert failed == {"fp32", "fp32+tf32"}


def test_a_resumed_search_ends_the_same_with_no_new_build(unstable):
    folder, first = unstable
    again = tuned(folder, unstable=has_wide_convolution)
    assert again.policy.options == first.policy.options
    assert statuses(again) == statuses(first)


def test_a_search_from_the_policy_keeps_the_rewrite(unstable, tmp_path):
    again = tuned(tmp_path, unstable[1].policy, unstable=has_wide_convolution)
    assert again.policy.options == unstable[1].policy.options


def test_a_wrong_format_is_built_again_as_a_product(tmp_path):
    result = tuned(tmp_path, wrong=has_composite_convolution)
    assert any("as matrix products" in warning for warning in result.to_dict()["warnings"])
    assert "unstable" not in statuses(result)
    assert result.to_dict()["runs"] == {"plain": 2000, "replays": 2000}


def test_sound_convolutions_are_never_rewritten(tmp_path):
    result = tuned(tmp_path)
    assert not result.policy.options.rewrites
    assert not any("matrix products" in warning for warning in result.to_dict()["warnings"])


def test_what_the_runtimes_own_kernels_showed_is_set_aside(tmp_path):
    with opened(tmp_path, MODEL, 1e-2, precisions=("fp16", "fp32", "fp16_acc32")) as parts:
        stock = Search(*parts, Controls(limit=lambda _: 3)).run().final
    space, trials = stock.setup.space, list(stock.history.trials.values())
    policy = space.policy(space.uniform("fp16_acc32", "fp32"))
    own = {"policy": policy, "number": 3, "origin": Origin.SAMPLED, "unrecognised": {"a": "fp32"}}
    history = History((*trials, Trial(**{**trials[1].model_dump(), **own})))
    multiplying = space.under(space.base.changed({"multiply_windows": True}))
    before = Assessment(stock.setup, history)
    after = Assessment(replace(stock.setup, space=multiplying), history)
    choice = space.group_of["a"], space.index["fp16_acc32"]
    assert (before.usable[choice], after.usable[choice]) == (False, True)
    assert [tried.trial.policy for tried in before.candidates if not tried.stock] == [policy]
    assert [tried.trial for tried in after.candidates] == trials
