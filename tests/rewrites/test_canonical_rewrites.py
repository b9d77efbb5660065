"""Each rewrite of the canonical form keeps the function, and leaves alone what it would change."""

from collections import Counter

import numpy as np
import onnx
import pytest
import spellings
from checking import assert_near, run
from nets import net, normal, samples_for
from spellings import attention, convolution, ints, long_convolution

from autotune.cpu.session import CpuModel
from autotune.ir.load import load_model
from autotune.rewrites import REWRITES, Stage, rewrites_of
from autotune.rewrites.canonical import canonical_step

CANONICAL = [rewrite.name for rewrite in rewrites_of(Stage.CANONICAL)]


def rewritten(proto, names=CANONICAL):
    """Return the model, and the rewrites that applied, once it gives the same on other inputs."""
    model, applied = load_model(proto), []
    for name in names:
        if settings := REWRITES[name].settings_for(model, samples_for(proto)):
            model = canonical_step(REWRITES[name], model, settings)
            applied.append(name)
    onnx.checker.check_model(model.to_proto(), full_check=True)
    (inputs,) = samples_for(proto, seed=1)
    assert_near(run(model.to_proto(), inputs), run(proto, inputs), 2e-5)
    return model, applied


def operators(model):
    return Counter(node.op_type for node in model.nodes())


@pytest.mark.parametrize("seed", range(60))
def test_any_attention_keeps_its_function(seed):
    proto = spellings.random_attention(seed)
    rewritten(proto, [*CANONICAL, "fold_attention_biases"])
    rewritten(proto, [name for index, name in enumerate(CANONICAL) if seed >> index % 6 & 1])


@pytest.mark.parametrize("seed", range(20))
def test_any_gemm_becomes_a_matmul_of_its_name(seed):
    model, _ = rewritten(spellings.random_gemm(seed))
    assert [(node.name, node.op_type) for node in model.nodes()] == [
        ("y", "MatMul"),
        ("y/Add", "Add"),
    ]


@pytest.mark.parametrize("seed", range(20))
def test_any_patch_convolution_becomes_a_matmul_of_its_name(seed):
    model, _ = rewritten(spellings.random_patches(seed))
    assert {node.name: node.op_type for node in model.nodes()}["c"] == "MatMul"


@pytest.mark.parametrize("seed", range(20))
def test_any_long_convolution_becomes_a_matmul_of_its_name(seed):
    model, _ = rewritten(spellings.random_long_convolution(seed))
    assert {node.name: node.op_type for node in model.nodes()}["c"] == "MatMul"


@pytest.mark.parametrize("seed", range(20))
def test_any_batch_norm_is_folded(seed):
    assert operators(rewritten(spellings.random_norm(seed))[0]) == {"Conv": 1, "Relu": 1}


@pytest.mark.parametrize(
    "proto",
    [
        convolution((3, 3), (6, 6), "strides = [2, 2]"),
        convolution((2, 2), (5, 6), "strides = [2, 2]"),
        convolution((2, 2), (6, 6), "strides = [2, 2], pads = [1, 1, 1, 1]"),
        convolution((2, 2), (6, 6), "strides = [2, 2], dilations = [2, 2]"),
        convolution((2, 2), ("h", "w"), "strides = [2, 2]"),
        convolution((1, 1), (4, 4), "strides = [1, 1]"),
        convolution((1, 1), (4, 4), after="y = Mul(c, k)", k=np.float32([1, 2, 3, 4])),
        convolution((1, 1), (4, 4), after="y = Sub(k, c)", k=np.ones((4, 1, 1), "f4")),
        convolution(
            (1, 1), (4, 4), after="m = Mul(c, k) y = Add(m, c)", k=np.ones((4, 1, 1), "f4")
        ),
        long_convolution(32),
        long_convolution(64, channels=1, groups=8),
        long_convolution(64, attributes=", strides = [2]"),
        long_convolution(64, attributes=", dilations = [2]"),
        long_convolution(64, attributes=', auto_pad = "SAME_UPPER"'),
    ],
    ids=[
        *("overlapping", "a remainder", "padded", "dilated", "dynamic", "pointwise"),
        *("scaled by column", "subtracted from a constant", "read twice"),
        *("short", "long and depthwise", "long and strided", "long and dilated", "long and auto"),
    ],
)
def test_other_convolutions_are_left_alone(proto):
    assert rewritten(proto)[1] == []


@pytest.mark.parametrize("scale", ["both", "queries", "scores", "computed"])
@pytest.mark.parametrize("projection", ["separate", "gemm", "split"])
def test_no_scale_is_left_however_it_was_spelled(projection, scale):
    model, applied = rewritten(attention(projection=projection, scale=scale))
    assert not {"Mul", "Div", "Pow", "Split", "Gemm"} & operators(model).keys()
    assert "centre_keys" in applied


def test_rotated_queries_get_one_scale_and_their_keys_none():
    model, _ = rewritten(attention(keys="rotary"))
    makers = {name: node.op_type for node in model.nodes() for name in node.output}
    (product,) = (node for node in model.nodes() if node.name == "product")
    assert [makers[name] for name in product.input] == ["Mul", "Transpose"]


@pytest.mark.parametrize("mask", spellings.MASKS)
@pytest.mark.parametrize("projection", spellings.PROJECTIONS)
def test_the_keys_get_a_mean_of_zero_and_the_values_keep_theirs(projection, mask):
    proto = attention(projection=projection, mask=mask, offset=50)
    (inputs,) = samples_for(proto)
    before, after = (
        CpuModel(model, ["k", "v"])(inputs) for model in (load_model(proto), rewritten(proto)[0])
    )
    assert np.abs(before["k"].mean(axis=(0, 2))).max() > 20
    assert np.abs(after["k"].mean(axis=(0, 2))).max() < 1e-3
    np.testing.assert_allclose(after["v"], before["v"], atol=1e-5)


@pytest.mark.parametrize("keys", ["rotary", "cached", "output"])
@pytest.mark.parametrize("projection", spellings.PROJECTIONS)
def test_keys_whose_bias_matters_are_not_centred(projection, keys):
    assert "centre_keys" not in rewritten(attention(projection=projection, keys=keys))[1]


@pytest.mark.parametrize(
    "ending",
    [
        "s = MatMul(q, kt) y = Softmax<axis = 1>(s)",
        "s = MatMul(q, k) y = Softmax(s)",
        "s = MatMul(q, kt) t = Tanh(s) y = Softmax(t)",
        "s = MatMul(q, kt) t = Where(mask, s, low) y = Softmax(t)",
        "s = MatMul(q, kt) t = Softmax(s) y = Add(s, t)",
    ],
    ids=["over queries", "over channels", "soft cap", "a mild mask", "scores read twice"],
)
def test_keys_are_not_centred_where_softmax_would_see_it(ending):
    rng = np.random.default_rng(0)
    proto = net(
        f"""g (float[2, 4, 4] x) => (float[2, 4, 4] y) {{ q = MatMul(x, wq)
            k0 = MatMul(x, wk) k = Add(k0, b) kt = Transpose<perm = [0, 2, 1]>(k) {ending} }}""",
        **{"wq": normal(rng, 4, 4), "wk": normal(rng, 4, 4), "b": normal(rng, 4)},
        **{"mask": np.tril(np.ones((4, 4), bool)), "low": np.float32(-5)},
    )
    assert rewritten(proto)[1] == []


def test_the_biases_become_rows_of_the_weights():
    model, applied = rewritten(attention(), [*CANONICAL, "fold_attention_biases"])
    assert applied[-1] == "fold_attention_biases" and "Add" not in operators(model)


def test_constants_and_fixed_sizes_are_folded_and_the_batch_size_is_not():
    proto = net(
        """g (float[batch, 4] x) => (float[batch, 3] y) {
            wt = Transpose(w) dims = Shape(x) rows = Gather(dims, first) cols = Slice(dims, a, b)
            n = Cast<to = 1>(rows) m = Cast<to = 1>(cols) p = MatMul(x, wt)
            q = Mul(p, n) y = Div(q, m) }""",
        w=normal(np.random.default_rng(0), 3, 4),
        **{"first": np.int64(0), "a": ints(1), "b": ints(2)},
    )
    model, _ = rewritten(proto)
    assert [node.name for node in model.nodes()] == ["dims", "rows", "n", "p", "q", "y"]
    assert model.weights["m"].array().tolist() == [4.0]


def test_a_constant_that_would_grow_or_is_drawn_at_random_is_not_folded():
    proto = net(
        """g (float[1] x) => (float[1] y) {
            many = Expand(one, size) total = ReduceSum(many) noise = RandomNormalLike(one)
            none = Sub(noise, noise) sum = Add(x, total) y = Add(sum, none) }""",
        one=np.ones(1, np.float32),
        size=ints(2**19),
    )
    assert rewritten(proto)[1] == []
