"""Tuning, building and explaining with quantised layers."""

import json
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import faulty
import nets
import numpy as np
import onnx
import pytest
from checking import run, simulate
from command import autotune as command
from holding import with_sample
from onnxruntime import quantization as ort
from quantising import by_largest, images, resnet
from refusing import Refuser
from requesting import explain
from searching import opened

import autotune
from autotune import BackendError, InputError, Policy
from autotune.ir.load import load_model
from autotune.quantize.calibration.corrections import smoothing_for
from autotune.quantize.calibration.histogram import Histogram
from autotune.quantize.qdq.grid import scale_for, snapped
from autotune.quantize.qdq.removal import dequantised
from autotune.search import quantisation
from autotune.search.loop import Controls, Search
from autotune.search.quantisation import MOST_BUILDS_WITHOUT_GAIN
from autotune.spec.formats import FORMATS

MODEL, DATA = resnet(outlier=60), images()
SIMULATED = {"data": DATA, "metric": "rmse", "backend": "simulate", "jobs": 1}
CHECKED = {"data": DATA, "backend": "simulate"}


def precisions(result):
    return {layer["name"]: layer["precision"] for layer in result.to_dict()["layers"]}


def error(model, policy, inputs):
    found = simulate(autotune.apply(model, policy), inputs)["y"]
    return np.sqrt(np.mean((found - run(model, inputs)["y"]) ** 2))


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    nets.saved(MODEL, folder)
    np.savez(folder / "data.npz", x=np.stack([sample["x"] for sample in DATA]))
    flags = "--data", "data.npz", "--metric", "rmse", "--backend", "simulate", "--jobs", 1
    ran = command("model.onnx", *flags, "--max-err", 0.05, "--quantize", "-o", "out", cwd=folder)
    assert ran.status == 0, ran
    return folder, flags, ran, Policy.load(folder / "out/policy.json")


def test_a_loose_budget_is_met_in_int8_and_the_reports_say_so(tuned):
    folder, _, ran, policy = tuned
    result = json.loads((folder / "out/result.json").read_text())
    assert {"a", "b", "c"} <= policy.calibration.layers.keys()
    assert result["winner"]["cost"] < 0.9 * result["baselines"]["fp16"]["cost"]
    assert "Quantised: " in ran.out
    assert "Raised from fp16" not in ran.out and "--quantize" in ran.out
    report = (folder / "out/report.html").read_text()
    assert "of the error from quantising" in report and "quantisation noise" in report


def test_the_policy_repeats_the_graph_under_other_names_too(tuned):
    folder, _, _, policy = tuned
    assert autotune.apply(MODEL, policy).graph == onnx.load(folder / "out/model.onnx").graph
    built = autotune.build(MODEL, policy, **CHECKED)
    assert built.policy.calibration == policy.calibration
    renamed = resnet(outlier=60)
    for node in renamed.graph.node:
        node.name += "/new"
    assert error(renamed, policy, DATA[0]) == error(MODEL, policy, DATA[0])


def test_smoothing_and_bias_correction_each_lower_the_error_on_other_data(tuned):
    policy, (unseen,) = tuned[3], images(1, 64, seed=1)
    ours = policy.calibration
    layers = {name: each.model_copy(update={"bias": None}) for name, each in ours.layers.items()}
    everything = {"x": np.concatenate([sample["x"] for sample in DATA])}
    others = ours.model_copy(update={"layers": layers}), by_largest(MODEL, everything)
    errors = [
        error(MODEL, policy.model_copy(update={"calibration": c}), unseen) for c in (ours, *others)
    ]
    assert ours.smoothing["stem"][0] == max(ours.smoothing["stem"])
    assert errors[0] < errors[1] / 1.1 and errors[1] < errors[2] / 3


def test_new_weights_are_calibrated_again(tuned):
    policy, other = tuned[3], resnet(seed=1)
    with pytest.raises(autotune.InputError, match="calibration is for other weights"):
        autotune.apply(other, policy)
    built = autotune.build(other, policy, **CHECKED)
    assert any("so they are calibrated again" in warning for warning in built.warnings)
    assert autotune.apply(other, built.policy).graph.node
    assert built.policy.calibration != policy.calibration
    again = autotune.build(other, built.policy, **CHECKED)
    assert again.policy.calibration == built.policy.calibration
    assert not any("weights" in warning for warning in again.warnings)


def test_the_study_reopens_with_and_without_quantising(tuned):
    folder, flags, *_ = tuned
    again = "model.onnx", *flags, "--storage", "out/study.journal", "--json"
    with_it = command(*again, "--max-err", 0.06, "--quantize", "-o", "a", cwd=folder)
    assert "Calibrating" not in with_it.err and with_it.json["winner"]["precisions"]["int8"]
    without = command(*again, "--max-err", 0.05, "-o", "b", cwd=folder)
    assert without.json["winner"]["label"] == "fp16"
    assert "--quantize may find a faster engine" in without.err


def test_held_out_samples_play_no_part_in_calibration():
    given = {**SIMULATED, "pin": "a=int8", "precisions": "fp16", "margin": 0}

    def calibration(factor, held):
        data = with_sample(DATA[:3], {"x": DATA[3]["x"] * factor}, held=held)
        return autotune.tune(MODEL, 1e3, **{**given, "data": data}).policy.calibration

    assert calibration(1, held=True) == calibration(4, held=True) != calibration(4, held=False)


def with_outlier_input():
    """One input channel is far larger than the rest, and nothing before it could smooth it."""
    model, sizes = nets.mlp([256] * 5, batch=64), np.float32([150] + [1] * 255)
    first = onnx.numpy_helper.to_array(model.graph.initializer[0]) / sizes[:, None]
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(first, "w0"))
    return model, [{"x": sample["x"] * sizes} for sample in nets.samples_for(model, 4)]


def test_a_tighter_budget_leaves_out_the_layer_that_loses_most():
    model, data = with_outlier_input()
    result = autotune.tune(model, 0.02, **{**SIMULATED, "data": data}, precisions="int8,fp16,fp32")
    layers = {each["name"]: each for each in result.to_dict()["layers"]}
    assert [layers[f"matmul{i}"]["precision"] for i in range(4)] == ["fp16", *["int8"] * 3]
    assert layers["matmul0"]["reason"] == "not quantised, for its quantisation noise"
    assert layers["matmul0"]["quantised_share"] > 0.8


def test_fp8_is_tuned_when_it_is_named():
    result = autotune.tune(MODEL, 0.2, **SIMULATED, precisions="fp8,fp16")
    assert precisions(result)["a"] == "fp8" and precisions(result)["stem"] == "fp16"


def test_an_end_that_does_not_matter_is_clipped_and_the_other_is_not():
    text = "g (float[N, 16] x) => (float[N, 16] y) { product = MatMul(x, w) y = Relu(product) }"
    model, rng = nets.net(text, w=np.eye(16, dtype="f4")), np.random.default_rng(0)
    values = nets.normal(rng, 64, 16)
    data = [{"x": np.where(values < 0, 8 * values, values)}]
    built = autotune.build(model, Policy.uniform("int8"), data=data, max_err=1, backend="simulate")
    assert 0.7 < built.policy.calibration.layers["product"].input / values.max() < 1.2


def test_explain_tells_clipping_from_noise():
    calibration = by_largest(resnet(), DATA[0])
    tight = calibration.layers["c"].model_copy(update={"input": calibration.layers["c"].input / 8})
    found = []
    for layers in (calibration.layers, {**calibration.layers, "c": tight}):
        policy = Policy(default="int8", calibration={"layers": layers})
        found.append(explain(resnet(), policy, data=DATA[:1], backend="simulate").layers[0])
    assert found[0].cause == "quantisation noise"
    assert (found[1].layer, found[1].cause) == ("c", "clipping") and found[1].share > 0.9


@dataclass(frozen=True)
class Timed(Refuser):
    """Each quantiser changes the latency by the factor `each`."""

    each: float = 1.0

    def __call__(self, settings):
        backend = super().__call__(settings)
        load = backend.load

        def timed(engine, options, **how):
            runner, nodes = load(engine, options, **how), onnx.load(engine).graph.node
            factor = self.each ** sum(node.op_type == "QuantizeLinear" for node in nodes)
            wide = 2 if not any(node.op_type == "Cast" for node in nodes) else 1
            runner.time = lambda *_: [factor * wide] * 3
            return runner

        backend.load = timed
        return backend


def has_quantisers(built, options):
    return any(node.op_type == "QuantizeLinear" for node in built.nodes.values()) and faulty.REFUSAL


@pytest.mark.parametrize(
    ("fault", "why"),
    [({"each": 1.05}, "times the time"), ({"refusal": has_quantisers}, faulty.REFUSAL)],
)
def test_where_it_does_not_pay_few_builds_are_spent_and_the_reason_is_given(tmp_path, fault, why):
    rig = Timed(tmp_path / "diary", **fault)
    result = autotune.tune(MODEL, 0.2, data=DATA, metric="rmse", quantize=True, jobs=1, backend=rig)
    assert set(precisions(result).values()) == {"fp16"}
    labels = [trial["label"] for trial in result.to_dict()["history"]]
    stock = {"fp16", "fp32", "fp32+tf32"}
    assert sum(label not in stock for label in labels) <= MOST_BUILDS_WITHOUT_GAIN
    for name in ("int8", "fp8"):
        assert any(w.startswith(f"no layer is in {name}") and why in w for w in result.warnings)


def test_builds_that_are_still_running_count_among_those_few(tmp_path):
    with opened(tmp_path, MODEL, 10.0, quantised=("int8", "fp8")) as parts:
        after_fp16 = Search(*parts, Controls(limit=lambda _: 1)).run().final
    (seed, _), space = quantisation.seeds(after_fp16), after_fp16.setup.space

    def may_quantise_beside(builds):
        running = [space.point(seed.policy)] * builds
        return quantisation.usable(after_fp16, running)[:, space.is_quantised].any()

    assert may_quantise_beside(MOST_BUILDS_WITHOUT_GAIN - 1)
    assert not may_quantise_beside(MOST_BUILDS_WITHOUT_GAIN)


def test_a_search_that_is_cut_short_does_not_blame_the_format(tmp_path):
    rig = Timed(tmp_path / "diary")
    result = autotune.tune(
        MODEL, 0.2, data=DATA, metric="rmse", quantize=True, trials=1, backend=rig
    )
    assert "no layer is in int8: the search was stopped before it tried any" in result.warnings


def test_a_runtime_without_them_is_refused(tmp_path):
    rig = Refuser(tmp_path / "diary", can={"formats": ("fp16", "fp32")})
    with pytest.raises(BackendError, match="have neither"):
        autotune.tune(MODEL, 0.2, data=DATA, quantize=True, backend=rig)


@pytest.mark.parametrize("asked", [{"quantize": True}, {"pin": "matmul0=int8"}])
def test_random_inputs_cannot_calibrate(asked):
    with pytest.raises(InputError, match="calibrated on real samples; give them with data="):
        autotune.tune(nets.mlp(), 0.2, backend="simulate", **asked)


def by_onnx_runtime(folder, model=MODEL, data=DATA, **options):
    extra = {"AddQDQPairToWeight": True, "ActivationSymmetric": True, "QuantizeBias": False}
    path, reader = (
        folder / "quantised.onnx",
        SimpleNamespace(get_next=partial(next, iter(data), None)),
    )
    source = nets.saved(model, folder)
    ort.quantize_static(source, path, reader, per_channel=True, extra_options=extra | options)
    return path


def test_layers_are_taken_out_of_a_model_that_came_quantised(tmp_path):
    model, data = with_outlier_input()
    path = by_onnx_runtime(tmp_path, model, data)
    given = {**CHECKED, "data": data, "reference": [run(model, sample) for sample in data]}
    with pytest.raises(autotune.BudgetNotMet):
        autotune.tune(path, 0.03, metric="rmse", trials=2, **given)
    result = autotune.tune(path, 0.03, metric="rmse", quantize=True, **given)
    assert [precisions(result)[f"matmul{i}"] for i in range(4)] == ["fp16", *["int8"] * 3]
    own = dequantised(load_model(path)).own_scales["matmul1"]
    assert result.policy.calibration.layers["matmul1"].input == 127 * own
    assert autotune.build(path, result.policy, **given).errors == result.errors
    with pytest.raises(InputError, match="float model's outputs as reference="):
        autotune.build(path, result.policy, data=data, backend="simulate")


def test_weights_that_are_stored_quantised_keep_their_rounding(tmp_path):
    path = by_onnx_runtime(tmp_path, AddQDQPairToWeight=False)
    plain = autotune.apply(path, Policy(default="fp32", dequantize=True))
    assert not {"QuantizeLinear", "DequantizeLinear"} & {node.op_type for node in plain.graph.node}
    truth, before, after = (run(m, DATA[0])["y"] for m in (MODEL, onnx.load(path), plain))
    assert 1e-3 < np.std(after - truth) < np.std(before - truth)


def test_quantisers_that_hide_an_activation_function_are_not_taken_out(tmp_path):
    path = by_onnx_runtime(tmp_path, ActivationSymmetric=False)
    with pytest.raises(InputError, match="is not symmetric"):
        autotune.tune(path, 0.03, **SIMULATED, reference=[], quantize=True)


@pytest.mark.parametrize("name", ["int8", "fp8"])
@pytest.mark.parametrize("share", [1, 0.2])
def test_the_histogram_predicts_what_a_range_loses(name, share):
    values, form = np.random.default_rng(0).standard_t(4, 100_000).astype("f4"), FORMATS[name]
    largest, found = share * np.abs(values).max(), Histogram.of(values)
    lost = np.mean((snapped(values, scale_for(largest, form), form) - values) ** 2)
    assert found.losses(largest, form).sum() == pytest.approx(lost, rel=0.15)


def test_a_range_widens_as_clipping_matters_more():
    found = Histogram.of(np.random.default_rng(0).laplace(size=100_000))
    ranges = [found.best_range(FORMATS["int8"], [1, gain, gain]) for gain in (0.01, 1, 1e4)]
    assert ranges[0] < ranges[1] < ranges[2] == pytest.approx(found.largest, rel=0.01)
    assert found.best_range(FORMATS["fp8"], [1, 1, 1]) > found.largest


def test_a_channel_that_is_seldom_active_is_not_scaled_up():
    steady, rare, idle = [1, 1, 1, 1], [1, 0.1, 0.1, 0.05], [1, 0, 0, 0]
    peaks = np.array([[16, 16, 16, 16], steady, rare, idle], "f4")
    assert (smoothing_for(peaks, 1), smoothing_for(peaks, 0.5)) == ("4044", "2022")
