"""Sorting nodes by what a change of precision does to them."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from onnx import NodeProto

from autotune.ir.extreme_constants import extremes
from autotune.ir.integer_kernels import between_quantisers, fused, weight_only
from autotune.ir.model import Model, graphs, int_attribute, reads, subgraphs
from autotune.ir.schema import QUANTISED, Slots, slots
from autotune.ir.size_arithmetic import counting

PRODUCTS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"}
SHAPE_READERS = {"Shape", "Size"}

# Every output element is one of the input elements, so rounding before or after is the same.
_SELECTING = {
    *("Identity", "Cast", "ConstantOfShape", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("Transpose", "Expand", "Tile", "Concat", "Split", "Slice", "Pad", "Trilu", "Compress"),
    *("Gather", "GatherElements", "GatherND", "DepthToSpace", "SpaceToDepth", "Dropout"),
    *("Where", "Relu", "Clip", "Max", "Min", "Neg", "Abs", "TopK", "ReverseSequence"),
    *("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin"),
}


class PrecisionMode(Enum):
    """How a layer comes by its precision."""

    FIXED = "keeps its types: control flow, plugins, quantised layers, arithmetic on sizes"
    PASSIVE = "does not round, so it takes the narrowest type that changes no value"
    ACTIVE = "rounds, so the policy decides"


@dataclass(frozen=True)
class Layer:
    """A node, with its precision mode and the tensors whose type may change."""

    node: NodeProto
    mode: PrecisionMode
    slots: Slots | None

    @property
    def is_product(self) -> bool:
        return self.mode is PrecisionMode.ACTIVE and self.node.op_type in PRODUCTS

    @property
    def module(self) -> str | None:
        """Return the PyTorch module that holds it, which the dynamo exporter keeps in metadata."""
        notes = {note.key: str(note.value) for note in self.node.metadata_props}
        scopes = re.findall("'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", ""))
        return next(filter(None, reversed(scopes[:-1])), None)  # the last is the operation

    @property
    def float_inputs(self) -> list[str]:
        return [self.node.input[i] for i in self.slots.inputs] if self.slots else []

    @property
    def float_outputs(self) -> list[str]:
        return [self.node.output[i] for i in self.slots.outputs] if self.slots else []


class Layers:
    """The model's nodes by name and in order, each with its precision mode.

    `varying` tensors depend on the inputs' values. `masked` ones carry a constant beyond fp16's
    range, such as an attention mask, and `faint` ones a constant below it, such as an epsilon.
    Both are clamped whenever they are narrowed.

    `exact` layers compute sizes, lengths or indices from the inputs' values. `quantised` ones run
    in integer kernels, and `unfused` ones lie between those and run in floats. `weight_only`
    ones unpack integer weights for float layers, and take their readers' type.

    Where `model` is a canonical form, `original` has the layers of the model as it was exported.
    That one keeps the `forms` that were made of it, and the `steps` on the way to them.
    """

    def __init__(self, model: Model, original: Layers | None = None) -> None:
        self.model, self._original = model, original
        self.forms: dict[str, Layers] = {}
        self.steps: dict[str, Model] = {}
        self.boundary = {v.name for graph in graphs(model.proto.graph) for v in graph.output}
        self.varying = _varying(model)
        self.masked, self.faint = extremes(model, _SELECTING)
        self.weight_only = weight_only(model, PRODUCTS, self.varying)
        between = between_quantisers(model, PRODUCTS, self.weight_only)
        self.quantised = fused(model, PRODUCTS, between, self.varying)
        self.unfused = between - self.quantised
        retypable = {node.name: self._retypable_slots(node) for node in model.nodes()}
        counts = counting(model, PRODUCTS, self.masked)
        self.exact = {
            node.name
            for node in model.nodes()
            if retypable[node.name] and node.name in counts
            if not self.varying.isdisjoint(node.output)
        }
        self.by_name = {
            node.name: self._layer(node, retypable[node.name]) for node in model.nodes()
        }
        self.active = [
            layer for layer in self.by_name.values() if layer.mode is PrecisionMode.ACTIVE
        ]

    @property
    def original(self) -> Layers:
        return self._original or self

    def passive_beside(self, layer: Layer) -> list[Layer]:
        """Return the passive layers that share a tensor with `layer`, and so may take its type."""
        tensors = (*layer.float_inputs, *layer.float_outputs)
        return [passive for name in tensors for passive in self._passive_at.get(name, ())]

    def _retypable_slots(self, node: NodeProto) -> Slots | None:
        """Return the inputs and outputs whose type may change, or None if all must keep theirs."""
        is_integer = node.op_type in QUANTISED and node.name not in self.weight_only
        if is_integer or node.name in self.quantised:
            return None
        retypable = slots(self.model, node)
        if retypable and node.op_type == "Cast" and not retypable.inputs:
            # From integers straight to fp16, there would be no place to clamp a mask.
            return None if node.output[0] in self.masked else retypable
        return retypable

    def _layer(self, node: NodeProto, retypable: Slots | None) -> Layer:
        if retypable and node.name not in self.exact:
            if node.op_type in _SELECTING or node.name in self.weight_only or not retypable.outputs:
                return Layer(node, PrecisionMode.PASSIVE, retypable)
            if not self.varying.isdisjoint(reads(node)):
                return Layer(node, PrecisionMode.ACTIVE, retypable)
        return Layer(node, PrecisionMode.FIXED, None)

    @cached_property
    def _passive_at(self) -> dict[str, list[Layer]]:
        by_tensor = defaultdict(list)
        for layer in self.by_name.values():
            if layer.mode is PrecisionMode.PASSIVE:
                for name in (*layer.float_inputs, *layer.float_outputs):
                    by_tensor[name].append(layer)
        return by_tensor


def sum_length(node: NodeProto, shapes: Mapping[str, Sequence[int | None]]) -> int:
    """Return how many terms each element of a product's result sums, or 1 if that is unknown."""
    left, right = (shapes.get(name) or (1,) for name in [*node.input, ""][:2])
    if node.op_type in ("Conv", "ConvTranspose"):
        return math.prod(size or 1 for size in (right[1:] if node.op_type == "Conv" else right[:1]))
    known = right[-2:][0] if node.op_type == "MatMul" else 1
    return max(left[0 if int_attribute(node, "transA", 0) else -1] or 1, known or 1)


def _varying(model: Model) -> set[str]:
    """Return the tensors whose values depend on the inputs' values, or are random."""
    varying = {value.name for graph in graphs(model.proto.graph) for value in graph.input}
    for node in model.nodes():
        varies = any(subgraphs(node)) or not varying.isdisjoint(reads(node))
        if node.op_type not in SHAPE_READERS and (varies or node.op_type.startswith("Random")):
            varying.update(name for name in node.output if name)
    return varying
