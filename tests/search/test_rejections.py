"""What a search learns from a finalist that fails confirmation, and what that costs the bound."""

import faulty
import nets
import numpy as np
import pytest
from holding import with_sample

import autotune
from autotune.evaluate.holdout.split import held_out
from autotune.search.engines import Engines
from autotune.search.scheduler import Scheduler

RNG = np.random.default_rng(0)
WEIGHTS = {name: nets.normal(RNG, 128, 128) * 0.09 for name in ("v", "w")}
PRODUCTS = "[first] a = MatMul(x, v) b = Tanh(a) [second] t = MatMul(b, w)"
SIGNATURE = "g (float[64,128] x, float[1] z) => (float[64,128] y)"
SHIFTED = nets.net(f"{SIGNATURE} {{ {PRODUCTS} u = Add(t, z) y = Sub(u, z) }}", **WEIGHTS)
"""It loses digits in fp16 only where `z` is large."""
GATED = nets.net(
    f"{SIGNATURE} {{ {PRODUCTS} [square] s = Mul(z, z) g = Softsign(s) y = Mul(t, g) }}", **WEIGHTS
)
"""It overflows in fp16 only where `z` is large."""


def sample(z=1.0):
    return {"x": nets.normal(RNG, 64, 128), "z": np.float32([z])}


ORDINARY = [sample() for _ in range(11)]
SHIFTING, OVERFLOWING = (with_sample(ORDINARY, sample(z), held=True) for z in (40, 1000))


def tune(model, data, max_err=None, **more):
    return autotune.tune(model, max_err, data=data, backend="simulate", **more)


def unseen(result):
    return result.to_dict()["unseen"]


def test_a_rejection_counts_after_a_resume_and_from_the_policy(tmp_path):
    stored = {"storage": tmp_path / "study.journal", "trials": 5}
    first = tune(SHIFTED, SHIFTING, 5e-3, **stored)
    assert unseen(first)["rejected"] > 0
    first.policy.save(policy := tmp_path / "policy.json")
    later = [
        tune(SHIFTED, SHIFTING, 5e-3, seed=7, **stored),
        tune(SHIFTED, SHIFTING, from_policy=policy, **stored),
        tune(SHIFTED, SHIFTING[::-1], from_policy=policy),
    ]
    assert [unseen(result) for result in later] == [unseen(first)] * 3


def test_under_a_looser_budget_a_rejected_finalist_may_win_and_is_still_paid_for(tmp_path):
    stored = {"storage": tmp_path / "study.journal", "trials": 5}
    strict, loose = (tune(SHIFTED, SHIFTING, limit, **stored) for limit in (5e-3, 1))
    assert loose.to_dict()["winner"]["label"] == "fp16"
    assert unseen(loose)["bound"] == unseen(strict)["bound"]


def test_samples_that_a_policy_was_tuned_on_are_not_unseen_in_a_part_of_the_data():
    first = tune(SHIFTED, ORDINARY, 1, trials=1)
    searched = [s for i, s in enumerate(ORDINARY) if i not in held_out(ORDINARY)[0]]
    assert unseen(tune(SHIFTED, searched, from_policy=first.policy))["items"] == 0
    fresh = [sample() for _ in range(8)]
    assert unseen(tune(SHIFTED, fresh, from_policy=first.policy))["items"] == 2 * 64


def test_the_same_rows_in_other_batches_get_no_bound_from_a_policy():
    policy = tune(SHIFTED, ORDINARY, 1, trials=1).policy
    rows = np.roll(np.vstack([given["x"] for given in ORDINARY]), 5, axis=0)
    shifted = [{**ORDINARY[0], "x": batch} for batch in np.split(rows, len(ORDINARY))]
    assert unseen(tune(SHIFTED, shifted, from_policy=policy)) is None


def test_a_policy_that_does_not_say_what_it_was_tuned_on_gets_no_bound():
    policy = tune(SHIFTED, ORDINARY, 1, trials=1).policy
    older = policy.model_copy(
        update={"tuned_on": policy.tuned_on.model_copy(update={"exposure": None})}
    )
    again = tune(SHIFTED, ORDINARY, from_policy=older)
    assert unseen(again) is None
    assert unseen(tune(SHIFTED, ORDINARY, from_policy=again.policy)) is None


def test_an_overflow_on_a_held_out_sample_raises_only_its_layers_and_is_paid_for():
    result = tune(GATED, OVERFLOWING, 0.05)
    precisions = {layer["name"]: layer["precision"] for layer in result.to_dict()["layers"]}
    assert precisions["square"] != "fp16" == precisions["first"] == precisions["second"]
    assert (unseen(result)["rejected"], unseen(result)["items"]) == (1, 2 * 64)
    assert unseen(result)["bound"] == pytest.approx(1 - (0.025 / 16 / 2 / 3) ** (1 / 128))


def test_no_margin_gives_the_fastest_engine_that_passes_on_every_sample():
    summary = tune(SHIFTED, SHIFTING, 2.5e-3, margin=0, trials=4).to_dict()
    faster = [trial for trial in summary["history"] if trial["cost"] < summary["winner"]["cost"]]
    assert faster and {trial["status"] for trial in faster} == {"missed"}
    assert summary["winner"]["label"] != "fp32" and summary["fastest_passing"] is None


@pytest.mark.parametrize(("data", "passes"), [(ORDINARY, True), (SHIFTING, False)])
def test_a_faster_engine_is_called_passing_only_if_it_passes_on_every_sample(data, passes):
    summary = tune(SHIFTED, data, 5e-3, margin=0.9, trials=2).to_dict()
    fp16 = summary["baselines"]["fp16"]
    assert summary["fastest_passing"] == (fp16 if passes else None)
    assert (fp16["status"], fp16["unconfirmed"]) == ("met" if passes else "missed", False)


def test_an_engine_that_is_no_faster_when_it_is_checked_is_not_called_faster(monkeypatch):
    def confirm(self, trial, runs, real=Engines.confirm):
        checked, confirmed = real(self, trial, runs)
        return checked.model_copy(update={"latency_ms": 1.0}), confirmed

    monkeypatch.setattr(Engines, "confirm", confirm)
    summary = tune(SHIFTED, ORDINARY, 5e-3, margin=0.9, trials=2).to_dict()
    assert (summary["baselines"]["fp16"]["status"], summary["fastest_passing"]) == ("met", None)


def test_the_tables_set_apart_what_was_not_checked_on_every_sample(tmp_path):
    result = tune(SHIFTED, ORDINARY, 1)
    marks = {name: stock["unconfirmed"] for name, stock in result.to_dict()["baselines"].items()}
    assert marks == {"fp16": False, "fp32": True}
    result.save(tmp_path / "out")
    assert ">unconfirmed<" in (tmp_path / "out/report.html").read_text()


@pytest.fixture
def on_paper(tmp_path):
    def run(name, faults, **more):
        rig = faulty.Rig(tmp_path / name, faults)
        model = nets.mlp([16] * 5)
        given = {"data": nets.samples_for(model, 2), "metric": "rel", "jobs": 1}
        return autotune.tune(model, 0.05, backend=rig, **given, **more), rig

    return run


def test_an_engine_that_was_unstable_stays_rejected(tmp_path, on_paper):
    journal = tmp_path / "study.journal"
    first, rig = on_paper("first", {("confirm", 1): "unstable"}, storage=journal, trials=3)
    unstable = rig.keys("confirm")[0]
    for name, start in (
        ("resumed", {"storage": journal}),
        ("moved", {"from_policy": first.policy}),
    ):
        result, rig = on_paper(name, {}, trials=3, **start)
        assert unstable not in rig.keys("confirm")
        assert result.to_dict()["runs"]["plain"] == 2000


def test_nothing_new_is_built_after_the_fourth_rejection(on_paper, monkeypatch):
    rejections_when_searching, step = set(), Scheduler.run

    def watched(search):
        rejections_when_searching.add(len(search._state.history.rejected))
        return step(search)

    monkeypatch.setattr(Scheduler, "run", watched)
    on_paper("diary", {("confirm", turn): "refuse" for turn in range(1, 5)})
    assert rejections_when_searching == {0, 1, 2, 3}
