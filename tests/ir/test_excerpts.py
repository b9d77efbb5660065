"""Finding the part of a graph that a tensor needs."""

import nets
import pytest

from autotune.ir.excerpts import Ancestry

MODEL = nets.net(
    """g (float[4] x, bool flag) => (float[4] y, float[4] aside) {
        a = Relu(x)
        b = Neg(a)
        aside = Exp(a)
        c = Add(b, a)
        y = If(flag) <
            then_branch = yes () => (float[4] t) { t = Abs(c) },
            else_branch = no () => (float[4] e) { e = Abs(x) }
        >
    }"""
)


@pytest.mark.parametrize(
    ("tensors", "stop_at", "needed"),
    [
        (["y"], [], ["a", "b", "c", "y"]),
        (["c", "aside"], ["a"], ["b", "aside", "c"]),
        (["c"], ["b", "c"], ["a", "c"]),
        (["x"], [], []),
    ],
)
def test_the_nodes_that_tensors_need_come_once_and_in_the_graphs_order(tensors, stop_at, needed):
    nodes = Ancestry(MODEL.graph.node).of(tensors, stop_at)
    assert [node.output[0] for node in nodes] == needed
