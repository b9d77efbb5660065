"""The search works on the canonical form, and keeps it only where it is right and no worse."""

from unittest import mock

import numpy as np
import onnx
import pytest
from nets import net, normal, samples_for
from replay import Replay
from spellings import attention

import autotune
from autotune import rewrites
from autotune.spec import policy

GEMM = {"projection": "gemm", "offset": 300.0}


def tuned(model, max_err, **options):
    options.setdefault("backend", "simulate")
    return autotune.tune(model, max_err, data=samples_for(model, 8), **options)


def labels(result):
    return [trial["label"] for trial in result.to_dict()["history"]]


@pytest.fixture(scope="module")
def rescued():
    model = attention(**GEMM)
    return model, tuned(model, 0.01)


def test_a_rewritten_fp16_meets_a_budget_that_the_exported_one_misses(rescued):
    _, result = rescued
    summary = result.to_dict()
    assert summary["baselines"]["fp16"]["errors"]["y"] > 0.03
    assert set(summary["winner"]["precisions"]) == {"fp16"} and not summary["winner"]["stock"]
    assert {"split_gemms", "centre_keys"} <= result.policy.options.rewrites.keys()


def test_its_policy_builds_and_explains_a_model_whose_nodes_were_renamed(rescued, tmp_path):
    model, result = rescued
    layers = {"g/MatMul_1": "fp32"}
    tuned_policy = result.policy.model_copy(update={"layers": layers, "model": None})
    data, options = samples_for(model, 8), {"backend": "simulate"}
    saved = autotune.build(model, tuned_policy, data=data, **options).policy

    renamed = onnx.ModelProto.FromString(model.SerializeToString())
    for node in renamed.graph.node:
        node.name = f"/block/{node.name}"
    built = autotune.build(renamed, saved, data=data, **options)
    assert built.policy.layers == {"/block/g/MatMul_1": "fp32"}
    assert [*built.policy.options.rewrites["centre_keys"]] == ["/block/g/MatMul_1"]


def test_a_search_from_its_policy_ends_at_once(rescued):
    model, result = rescued
    again = tuned(model, None, from_policy=result.policy)
    assert again.to_dict()["stop"] == "saved_policy" and again.errors == result.errors


def test_a_pinned_node_is_left_as_it_was_exported():
    result = tuned(attention(**GEMM), 0.1, pin={"Gemm": "fp32", "qs": "fp32"})
    pinned = {layer["name"]: layer for layer in result.to_dict()["layers"]}
    assert [(pinned[name]["operator"], pinned[name]["precision"]) for name in ("g", "qs")] == [
        ("Gemm", "fp32"),
        ("Mul", "fp32"),
    ]


class DropsTheMask(rewrites.Rewrite):
    name, description, stage = "drops_the_mask", "It is wrong.", rewrites.Stage.CANONICAL

    def apply(self, draft, settings):
        (where,) = draft.nodes("Where")
        draft.bypass(where, where.inputs[1])
        return True


class Slows(rewrites.Rewrite):
    name, description, stage = "slows", "It adds work.", rewrites.Stage.CANONICAL

    def apply(self, draft, settings):
        last = draft.nodes("MatMul")[-1]
        for _ in range(3):
            last = draft.add_after(last, "MatMul", draft.constant("eye", np.eye(64, dtype="f4")))
        return True


@pytest.fixture
def register():
    with mock.patch.dict(rewrites.REWRITES), mock.patch.dict(policy._REWRITE_OPTIONS):
        yield rewrites.register


def test_a_rewrite_that_changes_the_outputs_is_not_used_and_the_others_are(register):
    register(DropsTheMask())
    used = tuned(attention(mask="selected", offset=300.0), 0.01).policy.options.rewrites
    assert "centre_keys" in used and "drops_the_mask" not in used


def chain(*gains):
    rng = np.random.default_rng(0)
    steps = " ".join(
        f"p{i} = MatMul(x{i}, w) x{i + 1} = Mul(p{i}, g{i})" for i in range(len(gains))
    )
    return net(
        f"g (float[64, 64] x0) => (float[64, 64] y) {{ {steps} y = MatMul(x{len(gains)}, w) }}",
        w=normal(rng, 64, 64) / 8,
        **{f"g{i}": np.float32(gain) for i, gain in enumerate(gains)},
    )


def test_a_form_that_measures_slower_and_no_more_accurate_is_given_up(register):
    register(Slows())
    result = tuned(chain(1, 1), 1.8e-3, backend=Replay("onnxruntime", 1e4), trials=6, jobs=1)
    history = result.to_dict()["history"]
    products = [sum(trial["precisions"].values()) - 2 for trial in history]
    assert labels(result)[3] == "fp16, rewritten" and products == [3, 3, 3, 6, 3, 3]


class SlowsALittle(Slows):
    adds_kernels = True

    def apply(self, draft, settings):
        draft.add_after(
            draft.nodes("MatMul")[-1], "MatMul", draft.constant("eye", np.eye(64, dtype="f4"))
        )
        return True


def test_the_winner_does_without_a_rewrite_that_only_costs_it_time(register):
    register(SlowsALittle())
    model = attention(offset=300.0, heads=4, size=16)
    result = tuned(model, 0.01, backend=Replay("onnxruntime", 1e4), jobs=1)
    used = result.policy.options.rewrites
    assert "centre_keys" in used and "slows" not in used
    assert labels(result)[-2:] == ["without slows", "without centre_keys"]


def test_the_layer_that_causes_most_of_the_error_is_raised_among_the_first_builds():
    rng = np.random.default_rng(0)
    weights = {f"w{i}": normal(rng, 64, 64) / 8 for i in range(5)}
    model = net(
        """g (float[64, 64] x) => (float[64, 64] y) {
            far = Add(x, offset) a = MatMul(far, w0) near = Sub(a, back)
            b = MatMul(near, w1) c = MatMul(b, w2) d = MatMul(c, w3) y = MatMul(d, w4) }""",
        offset=np.full(64, 40, np.float32),
        back=40 * weights["w0"].sum(axis=0),
        **weights,
    )
    result = tuned(model, 0.02, backend=Replay("rtx", 1e4), trials=6, jobs=1)
    assert result.to_dict()["winner"]["label"] == "dominant layers raised"
    precisions = {layer["name"]: layer["precision"] for layer in result.to_dict()["layers"]}
    assert precisions["a"].startswith("compensated") and precisions["c"] == "fp16_acc32"
