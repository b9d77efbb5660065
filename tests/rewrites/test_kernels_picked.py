"""The kernels that TensorRT-RTX picks for our forms, read from engines that it builds on a CPU."""

import re
from collections import Counter

import numpy as np
import pytest
from nets import net, normal, samples_for
from spellings import attention, convolution, long_convolution

import autotune
from autotune.ir.load import load_model
from autotune.rewrites import REWRITES
from autotune.runtimes.base import RuntimeSettings
from autotune.runtimes.tensorrt.build import build_engine
from autotune.spec.policy import Options, Policy, ShapeRange

rtx = pytest.importorskip("tensorrt_rtx")


def listing(folder, model, precision, **rewrites):
    """Return the text in which an engine lists its tensors and kernels."""
    profile = {
        name: ShapeRange(min=array.shape, opt=array.shape, max=array.shape)
        for name, array in samples_for(model)[0].items()
    }
    options = Options(tf32=True, profile=profile, **rewrites)
    path = folder / "model.onnx"
    path.write_bytes(
        autotune.apply(model, Policy(default=precision, options=options)).SerializeToString()
    )
    engine = build_engine(
        rtx, path, options, [], RuntimeSettings(target="SM89")
    ).engine.read_bytes()
    return b"".join(re.findall(rb"header \{[\x1e-\x7e\n]+", engine)).decode()


def weight_types(text):
    """Return the type in which each matrix product reads its weights."""
    types = dict(re.findall(r'tensor=\{[^\n]*? name="([^"]+)"[^\n]* type=(\w+)', text))
    weights = re.findall(r'fully_connected=\{[^\n]*? input=\{"[^"]+" "([^"]+)"', text)
    return [types[name] for name in weights]


def copies_and_attentions(text):
    names = re.findall(r"function=\{ name=(\S+)", text)
    kinds = Counter("mha" if "mha" in name else "Move" in name for name in names)
    return kinds[True], kinds["mha"]


def test_a_split_gemm_reads_fp16_while_it_sums_in_fp32(tmp_path):
    rng = np.random.default_rng(0)
    model = net(
        "g (float[64, 128] x) => (float[64, 256] y) { y = Gemm(x, w, b) }",
        w=normal(rng, 128, 256),
        b=normal(rng, 256),
    )
    assert weight_types(listing(tmp_path, model, "fp16_acc32")) == ["float"]
    assert weight_types(listing(tmp_path, model, "fp16_acc32", split_gemms=True)) == ["half"]


def test_a_patch_convolution_becomes_a_product_that_reads_fp16(tmp_path):
    model = convolution((8, 8), (32, 32), "strides = [8, 8]")
    assert weight_types(listing(tmp_path, model, "fp16_acc32", multiply_patches=True)) == ["half"]


def test_a_long_convolution_leaves_no_convolution_kernel(tmp_path):
    model = long_convolution(128, channels=48, groups=4)
    assert "corrltn=" in listing(tmp_path, model, "fp16_acc32")
    assert "corrltn=" not in listing(tmp_path, model, "fp16_acc32", multiply_long_kernels=True)


@pytest.mark.parametrize("projection", ["separate", "gemm"])
def test_attention_stays_fused_and_needs_no_copy_once_its_biases_are_rows(tmp_path, projection):
    model = attention(projection=projection, tokens=64, heads=4, size=32)
    rewrites = dict.fromkeys(["split_gemms", "split_projections", "fold_attention_scales"], True)
    rewrites["centre_keys"] = REWRITES["centre_keys"].settings_for(
        load_model(autotune.apply(model, Policy(default="fp32", options=Options(**rewrites)))),
        samples_for(model),
    )
    assert copies_and_attentions(listing(tmp_path, model, "fp16", **rewrites)) == (3, 1)
    folded = listing(tmp_path, model, "fp16", fold_attention_biases=True, **rewrites)
    assert copies_and_attentions(folded) == (0, 1)


def test_windows_leave_no_convolution_kernel_and_read_fp16(tmp_path):
    model = convolution((3, 3), (32, 32), "pads = [1, 1, 1, 1]")
    text = listing(tmp_path, model, "fp16_acc32", multiply_windows=True)
    assert "corrltn=" not in text
    assert weight_types(text) == ["half"]
