"""A form that is unstable is dropped for the layers that had it and their like. It is injected."""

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

MODEL = nets.mlp([32, 32, 32, 32, 32, 2048, 1024])


@pytest.fixture(scope="module")
def after_one_unstable_build(tmp_path_factory):
    """The assessment once `matmul1` has been unstable in `compensated_concat`."""
    with opened(tmp_path_factory.mktemp("forms"), MODEL, 3e-4) as parts:
        stock = Search(*parts, Controls(limit=lambda _: 3)).run().final
    space, trials = stock.setup.space, list(stock.history.trials.values())
    point = space.uniform("fp32", "fp32")
    choices = list(point.choices)
    choices[space.group_of["matmul1"]] = space.index["compensated_concat"]
    policy = space.policy(replace(point, choices=tuple(choices)))
    fault = {"policy": policy, "number": 3, "origin": Origin.SAMPLED, "unstable": "injected"}
    unstable = Trial(**{**trials[1].model_dump(), **fault})
    return Assessment(stock.setup, History((*trials, unstable)))


@pytest.mark.parametrize(
    ("layer", "form", "is_usable"),
    [
        ("matmul1", "compensated_concat", False),
        ("matmul2", "compensated_concat", False),
        ("matmul5", "compensated_concat", True),
        ("matmul1", "compensated_fp16", True),
    ],
    ids=["that layer", "one of its size", "a far larger one", "the next form"],
)
def test_only_that_form_is_dropped_and_only_there(after_one_unstable_build, layer, form, is_usable):
    space = after_one_unstable_build.setup.space
    assert after_one_unstable_build.usable[space.group_of[layer], space.index[form]] == is_usable


def test_the_form_that_explains_every_unstable_build_is_the_only_one_blamed(tmp_path):
    rng = np.random.default_rng(0)
    model = nets.net(
        """g (float[2, 8, 8, 8] x) => (float[2, 8, 8, 8] y) {
            [conv0] a = Conv(x, k0) [conv1] b = Conv(a, k1)
            [matmul0] c = MatMul(b, w0) [matmul1] d = MatMul(c, w1)
            [matmul2] y = MatMul(d, w2) }""",
        **{f"k{i}": nets.normal(rng, 8, 8, 1, 1) for i in range(2)},
        **{f"w{i}": nets.normal(rng, 8, 8) for i in range(3)},
    )
    with opened(tmp_path, model, 1e-2) as parts:
        stock = Search(*parts, Controls(limit=lambda _: 3)).run().final
    space, trials = stock.setup.space, list(stock.history.trials.values())
    form, wide = space.index["compensated_concat"], space.uniform("fp32", "fp32")
    for layers, unstable in [
        (["conv0", "conv1", "matmul0", "matmul1", "matmul2"], "injected"),
        (["conv0", "conv1"], "injected"),
        (["conv1"], None),
        (["matmul0"], None),
    ]:
        raised = {space.group_of[name] for name in layers}
        choices = tuple(form if g in raised else k for g, k in enumerate(wide.choices))
        policy = space.policy(replace(wide, choices=choices))
        own = {"policy": policy, "number": len(trials), "unstable": unstable}
        trials.append(Trial(**{**trials[1].model_dump(), **own, "origin": Origin.SAMPLED}))
    assessment = Assessment(stock.setup, History(tuple(trials)))
    assert list(assessment.faulty_formats) == [("Conv", form)]
    assert assessment.trials[-1].trial.sound


def tuned_with_a_fault_in(layer, tmp_path):
    """Rounding `a` causes nearly all of the error, and `b` nearly all of the rest."""
    rng = np.random.default_rng(0)
    weights = {f"w{i}": nets.normal(rng, 64, 64) / 8 for i in range(5)}
    model = nets.net(
        """g (float[64, 64] x) => (float[64, 64] y) {
            x1 = Add(x, far) a = MatMul(x1, w0) a1 = Sub(a, back0)
            a2 = Add(a1, near) b = MatMul(a2, w1) b1 = Sub(b, back1)
            c = MatMul(b1, w2) d = MatMul(c, w3) y = MatMul(d, w4) }""",
        **{"far": np.full(64, 400, "f4"), "back0": 400 * weights["w0"].sum(axis=0)},
        **{"near": np.full(64, 40, "f4"), "back1": 40 * weights["w1"].sum(axis=0)},
        **weights,
    )
    rig = Miscompiler(tmp_path / "diary", unstable=lambda built: not built.is_fp16(layer))
    options = {"precisions": "fp16,compensated_acc32", "jobs": 1, "backend": rig}
    return autotune.tune(model, 0.012, data=nets.samples_for(model, 8), **options)


def test_a_form_that_is_unstable_in_one_layer_still_serves_in_those_that_need_it(tmp_path):
    summary = tuned_with_a_fault_in("d", tmp_path).to_dict()
    precisions = {layer["name"]: layer["precision"] for layer in summary["layers"]}
    assert [precisions[name] for name in "abd"] == [*["compensated_acc32"] * 2, "fp16"]
    assert "unstable" in [trial["status"] for trial in summary["history"]]
    assert summary["runs"] == {"plain": 2000, "replays": 2000}


def test_a_layer_that_fails_its_retest_does_not_get_the_form(tmp_path):
    with pytest.raises(autotune.BudgetNotMet) as miss:
        tuned_with_a_fault_in("b", tmp_path)
    history = miss.value.result.to_dict()["history"]
    retests = [trial["status"] for trial in history if trial["label"].startswith("retest")]
    assert retests.count("unstable") == 1
