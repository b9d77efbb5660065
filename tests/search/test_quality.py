"""How good the search's answers are, on simulated errors and modelled times."""

import nets
import numpy as np
import pytest
import searches
from onnx import numpy_helper
from threadpoolctl import threadpool_info, threadpool_limits

import autotune
from autotune.search import space
from autotune.search.regression import Regression


def uneven(folder, widths, seed):
    """A network whose layers differ in size and in how much their rounding matters."""
    model, rng = nets.mlp(widths, batch=64, seed=seed), np.random.default_rng(seed)
    for weight in model.graph.initializer:
        scaled = numpy_helper.to_array(weight) * np.float32(rng.choice([0.3, 1, 3]))
        weight.CopyFrom(numpy_helper.from_array(scaled, weight.name))
    np.savez(folder / "samples.npz", x=nets.normal(rng, 3, 64, widths[0]))
    files = nets.saved(model, folder), folder / "samples.npz"
    fp16 = autotune.Policy.uniform("fp16")
    built = autotune.build(files[0], fp16, data=files[1], max_err=1e9, backend="simulate")
    return files, built.errors["y"]


@pytest.mark.parametrize(("seed", "share"), [(0, 0.8), (1, 0.6), (2, 0.4)])
def test_it_comes_within_3_percent_of_trying_every_policy(tmp_path, seed, share):
    files, fp16_error = uneven(tmp_path, (64, 256, 32, 128, 16), seed)
    with searches.opened(*files, share * fp16_error, 40, precisions="fp16,fp32") as tuner:
        tuner.search()
        optimum = searches.exhaustive(tuner)
        assert 1 < optimum <= searches.best(tuner) <= 1.03 * optimum


def test_it_stops_by_itself_and_beats_plain_tpe_at_equal_builds(tmp_path):
    files, fp16_error = uneven(tmp_path, (64, *[128, 32] * 6, 16), seed=3)
    with searches.opened(*files, 0.6 * fp16_error, 100) as tuner:
        tuner.search()
        found, builds = searches.best(tuner), tuner.trials.count
        assert tuner.stopped == "no predicted gain exceeds timing noise"
    with searches.opened(*files, 0.6 * fp16_error, builds) as tuner:
        searches.plain_tpe(tuner)
        assert tuner.trials.count == builds
        assert found < searches.best(tuner)


def test_a_larger_margin_leaves_more_of_the_budget(tmp_path):
    (model, data), fp16_error = uneven(tmp_path, (64, 256, 32, 128, 16), seed=0)
    used = [
        autotune.tune(model, 1.2 * fp16_error, data=data, backend="simulate", margin=m).errors["y"]
        for m in (0, 0.6)
    ]
    assert used[0] == fp16_error
    assert used[1] <= 0.4 * 1.2 * fp16_error


def test_the_front_holds_exactly_the_trials_that_nothing_beats_on_both_counts(tmp_path):
    (model, data), fp16_error = uneven(tmp_path, (64, 256, 32, 128, 16), seed=0)
    result = autotune.tune(model, 0.5 * fp16_error, data=data, backend="simulate").to_dict()
    points = {t["number"]: (t["cost"], t["budget_used"]) for t in result["history"]}
    unbeaten = {
        point
        for point in points.values()
        if not any(p != point and p[0] <= point[0] and p[1] <= point[1] for p in points.values())
    }
    assert len(unbeaten) > 2
    assert [points[number] for number in result["front"]] == sorted(unbeaten)


def test_the_margin_holds_on_the_held_out_samples_too(tmp_path):
    (model, _), _ = uneven(tmp_path, (64, 256, 32, 128, 16), seed=0)
    rng = np.random.default_rng(1)
    data = [{"x": nets.normal(rng, 64, 64) * np.float32(size)} for size in (1, 1, 1, 2)]
    fp16 = autotune.Policy.uniform("fp16")
    seen, every = (
        autotune.build(model, fp16, data=some, max_err=1e9, backend="simulate").errors["y"]
        for some in (data[:3], data)
    )
    budget = 1.05 * every
    assert seen < 0.6 * budget
    result = autotune.tune(model, budget, data=data, backend="simulate", margin=0.4)
    assert result.errors["y"] <= 0.6 * budget
    assert result.policy.default != "fp32" or result.policy.layers or result.policy.operators


def test_one_product_that_overflows_does_not_cost_the_seeds():
    rng = np.random.default_rng(0)
    model = nets.net(
        """g (float[8, 32] x) => (float[8, 32] y) {
            small = MatMul(x, u)
            large = MatMul(small, v)
            squashed = Tanh(large)
            y = MatMul(squashed, u)
        }""",
        u=nets.normal(rng, 32, 32),
        v=4000 * nets.normal(rng, 32, 32),
    )
    result = autotune.tune(
        model,
        1e-2,
        data=nets.samples_for(model, 2),
        backend="simulate",
        precisions="fp16,fp32,compensated_fp16",
    )
    trials = {trial["label"]: trial for trial in result.to_dict()["history"]}
    assert trials["products fp16"]["precisions"]["fp16"] == 2
    assert trials["products compensated_fp16"]["precisions"]["compensated_fp16"] == 3
    assert trials["products compensated_fp16"]["status"] == "met"


@pytest.mark.parametrize(("share", "tried"), [(0.3, True), (1e-3, False), (100, False)])
def test_the_finest_form_is_kept_for_a_near_miss(monkeypatch, share, tried):
    monkeypatch.setitem(space._FORMS_BY_BACKEND, "simulate", ("compensated_fp16",))
    monkeypatch.setitem(space._FINER_BY_BACKEND, "simulate", "compensated")
    model = nets.mlp((32, 32, 32), batch=8, seed=0)
    data = nets.samples_for(model, 2)
    operators = dict.fromkeys(("MatMul", "Gemm"), "compensated_fp16")
    options = {"tf32": True}
    compensated = autotune.Policy(default="fp32", operators=operators, options=options)
    truth = autotune.build(model, compensated, data=data, max_err=1, backend="simulate")
    # As on a runtime without true fp32 products.
    monkeypatch.setattr(space.Space, "permits", lambda _, policy: policy.options.tf32)
    try:
        result = autotune.tune(model, share * truth.errors["y"], data=data, backend="simulate")
    except autotune.BudgetNotMet as miss:
        result = miss.result
    finest = [t for t in result.to_dict()["history"] if "compensated" in t["precisions"]]
    assert [trial["label"] for trial in finest] == ["finest form"] * tried


def test_proposals_use_one_blas_thread_and_leave_the_callers_setting(tmp_path, monkeypatch):
    def threads():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    (model, data), fp16_error = uneven(tmp_path, (64, 256, 32, 128, 16), seed=0)
    during, fit = set(), Regression.fit
    monkeypatch.setattr(Regression, "fit", lambda *a: (during.update(threads()), fit(*a)))
    with threadpool_limits(2, "blas"):
        autotune.tune(model, 0.5 * fp16_error, data=data, backend="simulate", trials=6)
        assert (during, threads()) == ({1}, {2})
