"""How good the search's answers are, on simulated errors and replayed latencies."""

import nets
import numpy as np
import onnx
import pytest
from cells import Cell
from holding import with_sample
from onnx import numpy_helper
from replay import Replay
from threadpoolctl import threadpool_info, threadpool_limits
from zoo import Case, cnn

import autotune
from autotune.cpu.session import CpuModel
from autotune.search import acquisition
from autotune.search.engines import Engines
from autotune.search.models import latency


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


def replayed(folder, widths, seed, share, runtime, precisions=None):
    (model, _), _ = uneven(folder, widths, seed)
    case = Case(onnx.load(model), lambda rng: nets.normal(rng, 64, widths[0]), scale=3e4)
    return Cell(case, Replay(runtime, case.scale, seed), share, precisions)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "share"), [(0, 0.8), (1, 0.6), (2, 0.4)])
def test_it_comes_within_3_percent_of_trying_every_policy(tmp_path, seed, share):
    cell = replayed(tmp_path, (64, 256, 32, 128, 16), seed, share, "onnxruntime", ("fp16", "fp32"))
    assert cell.tune(margin=0)[0] <= 1.03 * cell.exhaustive()


@pytest.mark.slow
def test_it_stops_by_itself_and_beats_plain_tpe_at_equal_builds(tmp_path):
    cell = replayed(tmp_path, (64, *[128, 32] * 6, 16), 3, 0.6, "tensorrt8")
    ms, result = cell.tune(margin=0, trials=100)
    assert result.to_dict()["stop"] == "converged"
    assert ms < cell.plain_tpe(result.trials)


@pytest.mark.slow
def test_mixes_do_not_inherit_the_layout_that_only_plain_fp32_prefers():
    case = cnn(0)
    _, result = Cell(case, Replay("onnxruntime", case.scale, 0), 0.4).tune()
    stock = [trial for trial in result.to_dict()["history"] if trial["stock"]]
    assert {trial["label"] for trial in stock if trial["status"] == "met"} == {"fp32"}
    assert result.policy.options.layout == "nhwc"


def fail_the_first_finalist(monkeypatch):
    def confirm(self, trial, runs):
        monkeypatch.setattr(Engines, "confirm", real)
        return trial.model_copy(update={"failure": "injected"}), None

    real = Engines.confirm
    monkeypatch.setattr(Engines, "confirm", confirm)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("share", "trials", "rejects", "builds"),
    [(0.6, None, False, 20), (0.6, 22, False, 22), (0.6, None, True, 40), (0.01, None, False, 40)],
    ids=["going well", "asked for more", "a finalist fails", "only fp32 passes"],
)
def test_the_default_limit_is_higher_for_a_hard_budget(
    tmp_path, monkeypatch, share, trials, rejects, builds
):
    widths, two = (64, *[128, 32] * 3, 16), ("fp16", "fp32")
    cell = replayed(tmp_path, widths, 3, share, "onnxruntime", two)
    monkeypatch.setattr(acquisition, "LEAST_IMPROVEMENT", 0)  # so it never converges
    if rejects:
        fail_the_first_finalist(monkeypatch)
    result = cell.tune(margin=0, trials=trials)[1].to_dict()
    assert result["trials"] == builds
    assert result["stopped"] == f"it reached the limit of {builds} builds"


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
    data = with_sample(data[:3], data[3], held=True)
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
    given = {"data": nets.samples_for(model, 2), "precisions": "fp16,fp32,compensated_fp16"}
    with pytest.raises(autotune.BudgetNotMet) as miss:  # A slow seed is built only if none passes.
        autotune.tune(model, 1e-9, backend="simulate", **given)
    trials = {trial["label"]: trial for trial in miss.value.result.to_dict()["history"]}
    assert trials["products fp16"]["precisions"]["fp16"] == 2
    assert trials["products compensated_fp16"]["precisions"]["compensated_fp16"] == 3
    assert trials["products compensated_fp16"]["errors"]["y"] < 1e-3


def test_where_nothing_passes_the_most_accurate_format_is_tried(tmp_path):
    cell = replayed(tmp_path, (32, 32, 32), 0, 1e-6, "rtx")
    with pytest.raises(autotune.BudgetNotMet) as miss:
        cell.tune()
    last = miss.value.result.to_dict()["history"][-1]
    assert (last["label"], last["precisions"]["compensated"]) == ("most accurate", 2)


def test_where_the_references_own_error_rules_out_the_aim_speed_still_decides(tmp_path):
    cell = replayed(tmp_path, (32, 64, 64, 32), 0, 0.05, "rtx")
    exact, rng = CpuModel(cell.space.layers.model), np.random.default_rng(0)
    noise = np.float32(0.9 * cell.budget) * rng.permutation(1 / np.arange(1, 65))[:, None]
    reference = [{"y": (exact(sample)["y"] + noise).astype(np.float32)} for sample in cell.data]
    result = cell.tune(reference=reference)[1].to_dict()
    labels = [trial["label"] for trial in result["history"]]
    slowest = result["history"][labels.index("most accurate")]
    assert slowest["number"] < [*labels, "mix"].index("mix")
    assert result["latency_ms"] < slowest["latency_ms"] and result["stop"] == "converged"
    assert any("other inputs will exceed it" in warning for warning in result["warnings"])


def test_proposals_use_one_blas_thread_and_leave_the_callers_setting(tmp_path, monkeypatch):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    (model, data), fp16_error = uneven(tmp_path, (64, 256, 32, 128, 16), seed=0)
    during, fit = set(), latency.fit
    monkeypatch.setattr(latency, "fit", lambda *a: during.update(threads()) or fit(*a))
    with threadpool_limits(2, "blas"):
        autotune.tune(model, 0.5 * fp16_error, data=data, backend="simulate", trials=6)
        assert (during, threads()) == ({1}, {2})


def test_where_fp16_passes_with_room_only_fp32_is_built_beside_it(tmp_path):
    _, result = replayed(tmp_path, (64, 128, 16), 0, 10, "rtx").tune()
    assert [trial["label"] for trial in result.to_dict()["history"]] == ["fp16", "fp32"]
