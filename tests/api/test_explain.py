"""`autotune explain`. The examples cover TF32 and a fold."""

from __future__ import annotations

import io

import numpy as np
import pytest
from command import autotune
from nets import net, normal, saved
from rich.console import Console

from autotune.explanation import Explanation
from autotune.report.explanation import print_explanation

GRAPH = """
g (float[4, 16] x) => (float[4, 16] squares, float[4, 16] floored, float[4, 16] waves,
                       int64[4, 1] best) {
    large = Mul(x, thousand)
    square = Mul(large, large)
    squares = Div(square, million)
    [floor] once = Max(x, tiny)
    twice = Max(once, tiny)
    floored = Sqrt(twice)
    angle = Add(x, thousand)
    waves = Sin(angle)
    close = Add(x, offset)
    best = ArgMax<axis = 1>(close)
}
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """Each branch of the graph has a fault of its own."""
    folder = tmp_path_factory.mktemp("explain")
    constants = {"thousand": 1e3, "million": 3e4, "tiny": 1e-12, "offset": 4.0}
    model = saved(net(GRAPH, **{n: np.float32(v) for n, v in constants.items()}), folder)
    x = np.clip(normal(np.random.default_rng(0), 4, 16), -1, 1)
    x[:, 0], x[:, 1] = 2, 2.0001
    np.savez(folder / "x.npz", x=x)
    ran = autotune("explain", model, "--data", folder / "x.npz", "--backend", "simulate", "--json")
    assert ran.status == 0
    return Explanation.model_validate(ran.json)


def with_cause(found, cause):
    return [finding for finding in found.layers if finding.cause == cause]


def test_the_first_layer_to_overflow_is_named(found):
    first = with_cause(found, "overflow")[0]
    assert (first.layer, first.share) == ("square", None) and "reach 4e+06" in first.detail
    assert found.errors["squares"] is None


def test_a_constant_that_vanishes_is_named_once(found):
    (finding,) = with_cause(found, "underflow")
    assert finding.layer == "floor" and "1e-12" in finding.detail and "'twice'" in finding.detail


@pytest.mark.parametrize(
    ("lines", "cause", "words"),
    [
        ("[origin] c = Max(x, tiny)  also = Identity(c)", "underflow", "constant 1e-12 is"),
        ("[origin] c = Pow(ten, exponent)  also = Identity(x)", "underflow", "constant is"),
        (
            "s = Shape(x)  [origin] m = ConstantOfShape<value = float[1] {-1e30}>(s)"
            "  c = Trilu(m, one)  also = Identity(c)",
            "overflow",
            "constant 1e+30 is",
        ),
    ],
    ids=["passed on", "computed", "held in an attribute"],
)
def test_a_clamped_constant_is_traced_to_its_origin(tmp_path, lines, cause, words):
    graph = f"""
    g (float[4, 4] x) => (float[4, 4] y, float[4, 4] also) {{
        {lines}
        sum = Add(x, c)
        y = Softmax(sum)
    }}
    """
    constants = {"tiny": 1e-12, "ten": 10, "exponent": -12}
    model = net(graph, one=np.int64(1), **{n: np.float32(v) for n, v in constants.items()})
    ran = autotune("explain", saved(model, tmp_path), "--backend", "simulate", "--json")
    first, *rest = ran.json["layers"]
    assert (first["layer"], first["cause"]) == ("origin", cause) and words in first["detail"]
    assert {finding["cause"] for finding in rest} == {"rounding"}


def test_rounding_is_ranked_by_share(found):
    rounding = with_cause(found, "rounding")
    assert {finding.layer for finding in rounding[:2]} <= {"angle", "waves", "large"}
    assert sum(finding.share for finding in rounding) == pytest.approx(1)
    angle = next(finding for finding in rounding if finding.layer == "angle")
    assert angle.detail == "its values reach 1002, where fp16 moves in steps of 0.5"


def test_a_tie_is_named(found):
    assert [finding.layer for finding in with_cause(found, "tie")] == ["best"]


def test_the_printed_form(found):
    console = Console(file=io.StringIO(), width=100)
    print_explanation(found, 2, console)
    text = console.file.getvalue()
    assert text.startswith("Error by output (simulated)") and "best: 4 values differ" in text
    assert "2. square (Mul, fp16)" in text and f"and {len(found.layers) - 2} more" in text
