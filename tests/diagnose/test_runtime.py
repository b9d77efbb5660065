"""Looking inside an engine that a stand-in runtime computes wrongly."""

from dataclasses import dataclass, replace
from functools import partial

import faulty
import nets
import numpy as np
import onnx
import pytest
from command import autotune

from autotune import Policy, explain
from autotune.cpu.session import cpu_session, run_session
from autotune.diagnose import inner_tensors
from autotune.ir.load import load_model
from autotune.runtimes import open_backend
from autotune.runtimes.base import RuntimeSettings
from autotune.runtimes.tensorrt.build import build_engine
from autotune.spec.errors import BackendError
from autotune.spec.policy import Options


@dataclass(frozen=True)
class WrongEngine(faulty.Rig):
    """Has the FP16 flag, and loads each engine through a subclass's `_load`, which spoils it."""

    most_values: int = inner_tensors._MOST_VALUES
    """How many inner values fit in memory."""

    def __call__(self, settings):
        inner_tensors._MOST_VALUES = self.most_values
        backend = super().__call__(settings)
        can = replace(backend.capabilities(), fp16_flag=True)
        backend.capabilities, backend.load = lambda: can, partial(self._load, backend.load)
        return backend


@dataclass(frozen=True)
class WrongConv(WrongEngine):
    """Multiplies the result of `conv1` by `factor`, or if `fused` only where it is no output."""

    factor: float = np.nan
    fused: bool = False

    def _load(self, load, engine, options, **how):
        model = onnx.shape_inference.infer_shapes(onnx.load(engine))
        graph, changed = model.graph, engine.with_name("wrong.onnx")
        conv = next((node for node in graph.node if node.name == "conv1"), None)
        is_narrow = any(t.data_type == onnx.TensorProto.FLOAT16 for t in graph.initializer)
        is_apart = self.fused and "c1" in {value.name for value in graph.output}
        if conv is None or is_apart or not (is_narrow or options.fp16_flag):
            return load(engine, options, **how)
        weight = next(t for t in graph.initializer if t.name.startswith("w1"))
        values = onnx.numpy_helper.to_array(weight)
        wrong = (values * self.factor).astype(values.dtype)
        weight.CopyFrom(onnx.numpy_helper.from_array(wrong, weight.name))
        onnx.save(model, changed)
        return load(changed, options, **how)


@dataclass(frozen=True)
class WrongNorm(WrongEngine):
    """Gives each LayerNormalization far too large a variance, if the graph has fp16."""

    def _load(self, load, engine, options, **how):
        model, changed = onnx.load(engine), engine.with_name("wrong.onnx")
        if any(t.data_type == onnx.TensorProto.FLOAT16 for t in model.graph.initializer):
            for node in model.graph.node:
                if node.op_type == "LayerNormalization":
                    node.attribute.append(onnx.helper.make_attribute("epsilon", 1e4))
        onnx.save(model, changed)
        return load(changed, options, **how)


@pytest.fixture
def folder(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]>
    g (float[batch, 4, 6, 6] x) => (float[batch, 4, 6, 6] y) {
        [conv0] c0 = Conv(x, w0)
        [act0] a0 = Tanh(c0)
        [conv1] c1 = Conv(a0, w1)
        [sum] s = Add(c1, a0)
        [conv2] y = Conv(s, w2)
    }"""
    model, rng = onnx.parser.parse_model(text), np.random.default_rng(0)
    for number, weight in enumerate(rng.standard_normal((3, 4, 4, 1, 1), np.float32)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{number}"))
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", x=rng.standard_normal((3, 4, 6, 6), np.float32))
    return tmp_path


def test_a_nan_is_traced_to_its_layer_and_cut_down_to_it(folder):
    flags = "m.onnx", "--data", "d.npz", "--max-err", "0.1", "--save-repro", "repro"
    ran = autotune("explain", *flags, cwd=folder, runtime=WrongConv(folder / "diary"))
    assert "The runtime is at fault: kernel" in ran.words
    assert "first layer to depart is 'conv1' (Conv): it gives a NaN" in ran.words
    assert "The worst is sample 0 (d.npz)" in ran.words
    assert "\n  __!__\n" in ran.out

    repro = folder / "repro"
    assert [node.name for node in onnx.load(repro / "model.onnx").graph.node] == ["conv1"]
    inputs, expected = (
        np.load(repro / f"golden/sample_000/{n}.npz") for n in ("inputs", "outputs")
    )
    assert inputs["a0"].shape == (1, 4, 6, 6)
    right = run_session(cpu_session(str(repro / "model.onnx")), dict(inputs))
    np.testing.assert_allclose(right["c1"], expected["c1"], atol=1e-2)
    assert np.isnan(np.load(repro / "actual/outputs.npz")["c1"]).all()
    assert "new or empty folder" in autotune("explain", *flags, cwd=folder).refusal()


def test_a_fault_that_looking_cures_is_a_fusion_and_keeps_its_neighbour(folder):
    runtime = WrongConv(folder / "diary", factor=2, fused=True)
    keywords = {"data": folder / "d.npz", "max_err": 0.1, "save_repro": folder / "repro"}
    diagnosis = explain(folder / "m.onnx", backend=runtime, **keywords).diagnosis
    assert (diagnosis.cause, diagnosis.trace.cured_by_looking) == ("fusion", True)
    kept = onnx.load(folder / "repro/model.onnx").graph.node
    assert [node.name for node in kept] == ["conv1", "sum"]


def test_the_fp16_flag_is_traced_in_three_builds(folder):
    runtime = WrongConv(folder / "diary", factor=1.5)
    policy = Policy(default="fp16", options=Options(fp16_flag=True))
    explained = explain(folder / "m.onnx", policy, data=folder / "d.npz", backend=runtime)
    (departure,) = explained.diagnosis.trace.departures
    assert (departure.layer, departure.error) == ("conv1", pytest.approx(0.5, rel=0.01))
    assert len(runtime.entries("build")) == 3


def test_a_layer_that_the_first_look_skips_is_found_by_a_second(folder):
    runtime = WrongConv(folder / "diary", factor=1.5, most_values=3 * 4 * 6 * 6 * 2)
    policy = Policy(default="fp16", options=Options(fp16_flag=True))
    explained = explain(folder / "m.onnx", policy, data=folder / "d.npz", backend=runtime)
    (departure,) = explained.diagnosis.trace.departures
    assert (departure.layer, departure.unseen) == ("conv1", ())
    assert len(runtime.entries("build")) == 4


def test_layers_that_cannot_be_seen_apart_are_named_together(folder):
    runtime = WrongConv(folder / "diary", factor=2, fused=True, most_values=3 * 4 * 6 * 6 * 2)
    diagnosis = explain(folder / "m.onnx", data=folder / "d.npz", backend=runtime).diagnosis
    (departure,) = diagnosis.trace.departures
    assert (departure.layer, departure.unseen) == ("conv2", ("conv1", "sum"))
    assert diagnosis.cause == "fusion"
    assert any("not seen: conv1, sum" in clue.replace("'", "") for clue in diagnosis.evidence)


def test_a_fusion_that_watching_every_layer_hides_is_found_by_watching_fewer(folder):
    model = onnx.load(folder / "m.onnx")
    model.graph.node[-1].output[0] = "c2"
    model.graph.node.append(onnx.helper.make_node("Add", ["c2", "x"], ["y"], name="skip"))
    onnx.save(model, folder / "m.onnx")
    runtime = WrongConv(folder / "diary", factor=2, fused=True)
    diagnosis = explain(folder / "m.onnx", data=folder / "d.npz", backend=runtime).diagnosis
    (departure,) = diagnosis.trace.departures
    assert (diagnosis.cause, departure.layer, departure.unseen) == ("fusion", "sum", ("conv1",))


@pytest.mark.parametrize("size", [10, 300])
def test_a_wrong_normalisation_is_put_down_to_its_squares_only_if_they_overflow(tmp_path, size):
    model = nets.net(
        """g (float[4, 8] x) => (float[4, 8] y) {
            product = MatMul(x, w)
            y = LayerNormalization(product, scale)
        }""",
        w=np.eye(8, dtype=np.float32),
        scale=np.ones(8, np.float32),
    )
    data = [{"x": np.linspace(-size, size, 32, dtype=np.float32).reshape(4, 8)}]
    diagnosis = explain(model, data=data, backend=WrongNorm(tmp_path / "diary")).diagnosis
    assert [inner.operator for inner in diagnosis.trace.departures] == ["LayerNormalization"]
    said = f"Its input reaches {size}, and a normalisation squares that"
    assert any(said in clue for clue in diagnosis.evidence) == (size > 256)


def test_wrong_parts_beyond_the_second_look_are_counted(tmp_path):
    blocks = (f"p{n} = MatMul(t{n}, w) t{n + 1} = LayerNormalization(p{n}, s)" for n in range(4))
    model = nets.net(
        f"g (float[4, 8] t0) => (float[4, 8] y) {{ {' '.join(blocks)} y = Add(t4, t0) }}",
        w=np.eye(8, dtype=np.float32),
        s=np.ones(8, np.float32),
    )
    runtime = WrongNorm(tmp_path / "diary", most_values=3 * 4 * 8)
    diagnosis = explain(model, data=nets.samples_for(model, 1), backend=runtime).diagnosis
    assert [inner.unseen for inner in diagnosis.trace.departures] == [(), ("t2", "p2")]
    assert "also errs in 1 later part of the graph" in diagnosis.evidence[-1]


def test_a_repro_keeps_only_the_casts_that_the_fault_needs(folder):
    model = onnx.load(folder / "m.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(4, np.float32), "bias"))
    model.graph.node[2].input.append("bias")
    onnx.save(model, folder / "m.onnx")
    policy = Policy(default="fp32", layers={"conv1": "fp16_acc32"})
    keywords = {"data": folder / "d.npz", "max_err": 0.1, "save_repro": folder / "repro"}
    explain(folder / "m.onnx", policy, backend=WrongConv(folder / "diary"), **keywords)
    kept = onnx.load(folder / "repro/model.onnx").graph.node
    assert [node.op_type for node in kept] == ["Cast", "Conv"]


def test_tensorrt_builds_with_debug_tensors(folder):
    trt = pytest.importorskip("tensorrt_rtx")
    shape = {"min": (1, 4, 6, 6), "opt": (1, 4, 6, 6), "max": (1, 4, 6, 6)}
    options = Options(profile={"x": shape})

    def built_with(*names):
        settings = RuntimeSettings(debug_tensors=frozenset(names), target="SM89")
        return build_engine(trt, folder / "m.onnx", options, [], settings).engine.read_bytes()

    assert len(built_with("c0", "c1", "y")) != len(built_with())


@pytest.mark.gpu
def test_a_sound_engines_inner_tensors_are_the_models(folder):
    try:
        runtime = open_backend("tensorrt", RuntimeSettings())
    except BackendError as error:
        pytest.skip(f"needs a GPU and its runtime: {error}")
    sample, shape = dict(np.load(folder / "d.npz")), (3, 4, 6, 6)
    options = Options(profile={"x": {"min": shape, "opt": shape, "max": shape}})
    model, ranks = load_model(folder / "m.onnx"), {"c0": 4, "a0": 4}
    seen = runtime.watch(model, ranks, folder, options, sample)
    np.testing.assert_allclose(seen["a0"], np.tanh(seen["c0"]), atol=1e-2)
    assert seen["a0"].shape == seen["y"].shape == shape
