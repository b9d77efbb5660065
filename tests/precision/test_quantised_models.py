"""Only what runs in an integer kernel is kept from the policy."""

import numpy as np
import pytest
from checking import input_types, rewritten
from command import autotune
from kinds import IO, W
from nets import net, saved

from autotune.formats import FP16, FP32
from autotune.graph.layers import Layers
from autotune.graph.load import load_model


def quantised(steps):
    text = f"""{{ q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        v = DequantizeLinear(w, s, z) {steps}
        q2 = QuantizeLinear(t, s, z) y = DequantizeLinear(q2, s, z) }}"""
    return net(IO + text, s=np.float32(0.05), z=np.int8(0), w=(W * 20).astype(np.int8), b=W[0])


@pytest.mark.parametrize(
    ("steps", "fused"),
    [
        ("u = Transpose(v) p = MatMul(d, u) a = Add(p, b) t = Relu(a)", "upat"),
        ("a = Add(d, d) t = Relu(a)", "at"),
        ("u = Transpose(d) t = MatMul(u, v)", "ut"),
        ("t = Softmax(d)", "t"),
        ("a = Add(d, b) e = Erf(a) t = Softmax(e)", ""),
        ("p = MatMul(d, v) a = Add(p, b) e = Erf(a) t = Mul(a, e)", "p"),
        ("p = MatMul(d, v) t = LayerNormalization(p, b)", "p"),
    ],
)
def test_an_integer_kernel_takes_in_only_its_epilogue(steps, fused):
    assert Layers(load_model(quantised(steps))).quantised == set(fused)


def test_float_layers_follow_the_policy():
    mixed = rewritten(quantised("p = MatMul(d, v) e = Erf(p) t = Softmax(e)"), "fp16")
    found = [input_types(mixed, operator)[0][0] for operator in ("MatMul", "Erf", "Softmax")]
    assert found == [FP32, FP16, FP16]


def test_a_model_with_nothing_to_choose_is_still_checked(tmp_path):
    path = saved(quantised("t = MatMul(d, v)"), tmp_path)
    ran = autotune(path, "--backend", "simulate", "--max-err", 0.5, "--json", cwd=tmp_path)
    assert (ran.status, ran.json["layers"]) == (0, [])
