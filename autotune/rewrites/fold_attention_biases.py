"""The rewrite that moves the biases of queries, keys and values into their weights."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
from onnx import TensorProto

from autotune.ir.weights import saturate
from autotune.rewrites.attention import Attention, attentions, trace_back
from autotune.rewrites.base import Rewrite, Stage
from autotune.rewrites.draft import Draft, Tensor, is_a
from autotune.rewrites.linear import Linear
from autotune.spec.formats import FP16

_ONES = 8
"""How many channels are added. Tensor cores read fp16 rows in multiples of eight."""


class FoldAttentionBiases(Rewrite):
    """Give the input of attention's linear layers channels of ones, and their biases as rows.

    Each bias takes two rows, its value in fp16 and the remainder, and so joins the product's sum
    before that is rounded. This matters most for centred keys, whose bias cancels much of the sum.
    TensorRT's fused attention then also reads the three results where they are, without copies.
    """

    name = "fold_attention_biases"
    description = (
        "The biases of attention's queries, keys and values became rows of their weights, which "
        "spares three roundings and three copying kernels in each attention."
    )
    stage = Stage.CANONICAL
    adds_kernels = True
    runtimes = ("tensorrt", "simulate")

    def apply(self, draft: Draft, settings: Any) -> bool:
        by_input = defaultdict(list)
        for attention in attentions(draft) if draft.opset >= 11 else ():
            for layer in _projections(draft, attention):
                if layer.add is not None:
                    by_input[layer.input.name].append(layer)
        order = {node.name: index for index, node in enumerate(draft.graph.nodes)}
        for layers in by_input.values():
            padded = _with_ones(draft, min(layers, key=lambda layer: order[layer.product.name]))
            for layer in layers:
                _fold(draft, layer, padded)
        return bool(by_input)


def _projections(draft: Draft, attention: Attention) -> list[Linear]:
    """Return the linear layers of the queries, keys and values, if all three can be changed."""
    odds = attention.softmax.outputs[0]
    while guards := [node for node in draft.readers(odds) if is_a(node, "Where", "Cast")]:
        odds = guards[0].outputs[0]
    mixing = draft.only_reader(odds)
    if mixing is None or not is_a(mixing, "MatMul"):
        return []
    layers = []
    for operand in (attention.queries, attention.keys, mixing.inputs[1]):
        source, scalings = trace_back(draft, operand)
        layer = Linear.making(draft, source)
        if layer is None or scalings or not draft.only_reader(source):
            return []
        layers.append(layer)
    return layers


def _with_ones(draft: Draft, layer: Linear) -> Tensor:
    """Return the layer's input with the channels of ones, whatever its rank."""
    product, x = layer.product, layer.input

    def constant(value: float, dtype: type = np.int64) -> Tensor:
        return draft.constant(f"{product.name}/constant", np.array([value], dtype))

    shape = draft.add_before(product, "Shape", x)
    draft.types[shape.name] = TensorProto.INT64
    shape = draft.add_before(product, "Slice", shape, constant(0), constant(-1))
    shape = draft.add_before(product, "Concat", shape, constant(_ONES), axis=0)
    ones = draft.add_before(product, "Expand", constant(1, np.float32), shape)
    return draft.add_before(product, "Concat", x, ones, axis=-1)


def _fold(draft: Draft, layer: Linear, padded: Tensor) -> None:
    assert layer.add is not None
    weight, (length, width) = layer.weight, layer.weight.shape
    rows = np.zeros((_ONES, width), np.float32)
    rows[0] = saturate(layer.bias, FP16)
    rows[1] = layer.bias - rows[0]
    matrix = draft.derived(
        f"{layer.product.name}/weight",
        (length + _ONES, width),
        lambda: np.vstack([weight.array(), rows]),
    )
    layer.product.inputs = [padded, matrix]
    draft.absorb(layer.product, layer.add)
