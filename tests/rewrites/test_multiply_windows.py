"""Convolutions in wide formats, written as MatMuls over windows."""

from collections import Counter

import numpy as np
import onnx
import pytest
from checking import assert_near, input_types, rewritten, run, simulate
from nets import net, normal, samples_for
from quantising import by_largest, images, resnet
from random_graphs import RandomGraph, random_policy
from spellings import convolution, long_convolution

import autotune
from autotune.spec.formats import FORMATS, FP16, FP32
from autotune.spec.policy import Options, Policy

WINDOWS = Options(multiply_windows=True)
WIDE = [name for name, form in FORMATS.items() if form.products or name == "fp32"]


def multiplied(model, default="fp32", **fields):
    result = rewritten(model, Policy(default=default, options=WINDOWS, **fields))
    onnx.checker.check_model(result, full_check=True)
    return result


def operators(model):
    return Counter(node.op_type for node in model.graph.node)


def residual_block(after="y = Relu(sum)", rows="6", **constants):
    rng = np.random.default_rng(0)
    return net(
        f"""g (float[2, 8, {rows}, 6] x) => (float[2, 8, {rows}, 6] y) {{
            a = Conv(x, k0, bias) active = Relu(a) b = Conv<pads = [1, 1, 1, 1]>(active, k1)
            halved = Mul(half, b) sum = Add(halved, active) {after} }}""",
        k0=normal(rng, 8, 8, 1, 1),
        k1=normal(rng, 8, 8, 3, 3) / 8,
        bias=normal(rng, 8),
        half=np.float32(0.5),
        **constants,
    )


def assert_same_function(model, result):
    (inputs,) = samples_for(model)
    assert_near({"y": run(result, inputs)["y"]}, run(model, inputs), 1e-5)


@pytest.mark.parametrize("seed", range(30))
def test_any_plain_convolution_becomes_a_matmul_of_its_name(seed):
    rng = np.random.default_rng(seed)
    kernel, strides, gaps = rng.integers(1, 4, (3, 1 + seed % 3))
    sizes = (kernel - 1) * gaps + rng.integers(1, 6, len(kernel))
    pads = rng.integers(0, 3, 2 * len(kernel)) * (seed % 4 > 0)
    attributes = f"strides={strides.tolist()}, dilations={gaps.tolist()}, pads={pads.tolist()}"
    model = convolution(kernel, sizes, attributes, seed % 2, seed=seed)
    result = multiplied(model)
    assert {node.name: node.op_type for node in result.graph.node}["c"] == "MatMul"
    assert_same_function(model, result)


@pytest.mark.parametrize("rows", [1, 4, 7])
def test_the_image_may_have_any_size(rows):
    model = residual_block(rows="rows")
    inputs = {"x": normal(np.random.default_rng(rows), 2, 8, rows, 6)}
    assert_near(run(multiplied(model), inputs), run(model, inputs), 1e-5)


@pytest.mark.parametrize("form", WIDE)
def test_every_wide_format_keeps_its_arithmetic(form):
    model = convolution((3, 3), (6, 6), "pads = [1, 1, 1, 1]", bias=False)
    (inputs,) = samples_for(model)
    result, direct = multiplied(model, form), rewritten(model, Policy(default=form))
    assert "Conv" not in operators(result)
    tolerance = 1e-3 if FORMATS[form].result == FP16 else 1e-5
    assert_near(simulate(result, inputs), simulate(direct, inputs), tolerance)


def test_the_matmul_has_the_precision_of_convolutions_and_not_that_of_matmuls():
    result = multiplied(residual_block(), operators={"Conv": "fp32", "MatMul": "fp16"})
    assert input_types(result, "MatMul") == [[FP32, FP32]] * 2


@pytest.mark.parametrize(
    ("model", "default"),
    [
        (residual_block(), "fp16"),
        (long_convolution(3, groups=2), "fp32"),
        (convolution((3, 3), (6, 6), 'auto_pad = "SAME_UPPER"'), "fp32"),
    ],
    ids=["fp16", "grouped", "automatic pads"],
)
def test_other_convolutions_are_left_alone(model, default):
    assert multiplied(model, default).graph == rewritten(model, Policy(default=default)).graph


@pytest.mark.parametrize(
    ("after", "fields", "transposes"),
    [
        ("y = Relu(sum)", {}, 2),
        ("y = Clip(sum, , half)", {}, 2),
        ("y = Mul(sum, by_column)", {}, 2),
        ("y = Add(sum, x)", {}, 2),
        ("y = Relu(sum)", {"barriers": ("active",)}, 3),
        ("y = Relu(sum)", {"layers": {"a": "compensated"}}, 2),
        ("size = Shape(a) y = Reshape(sum, size)", {}, 3),
    ],
)
def test_the_channels_stay_last_between_convolutions(after, fields, transposes):
    model = residual_block(after, by_column=np.arange(6, dtype="f4"))
    result = multiplied(model, **fields)
    assert operators(result)["Transpose"] == transposes
    assert_same_function(model, result)


def test_random_graphs_keep_their_outputs():
    changed = 0
    for seed in range(24):
        rng = np.random.default_rng(seed)
        model = RandomGraph(rng, opset=11 + seed % 13).model()
        (inputs,) = samples_for(model, seed=seed)
        result = multiplied(model)
        assert_near(run(result, inputs), run(model, inputs), 1e-5)
        changed += operators(result)["Conv"] < operators(model)["Conv"]
        mixed = random_policy(rng, model).model_copy(update={"options": WINDOWS})
        assert_near(simulate(rewritten(model, mixed), inputs), run(model, inputs), 0.05)
    assert changed > 4


@pytest.mark.parametrize("wide", ["stem", "a", "b", "c"])
def test_quantised_neighbours_keep_their_arithmetic(wide):
    model, (inputs,) = resnet(), images(1)
    fields = {"layers": {wide: "fp32"}, "calibration": by_largest(model, inputs)}
    result, direct = multiplied(model, "int8", **fields), Policy(default="int8", **fields)
    assert operators(result)["Conv"] == 3
    assert_near(simulate(result, inputs), simulate(rewritten(model, direct), inputs), 0.02)


def test_explain_names_the_layers_of_the_model():
    policy = Policy(default="fp16_acc32", options=WINDOWS)
    found = autotune.explain(resnet(), policy, data=images(2), backend="simulate").to_dict()
    assert {"stem", "a", "b", "c"} <= {layer["layer"] for layer in found["layers"]}
