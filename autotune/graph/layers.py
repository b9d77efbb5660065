"""Sorting nodes by what a change of precision does to them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from onnx import NodeProto

from autotune.graph.extremes import extremes
from autotune.graph.model import Model, graphs, reads, subgraphs
from autotune.graph.schema import Slots, slots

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


class Role(Enum):
    FIXED = "keeps its types: control flow, plugins, quantised layers, shape arithmetic"
    PASSIVE = "does not round, so it takes the narrowest type that changes no value"
    ACTIVE = "rounds, so the policy decides"


@dataclass(frozen=True)
class Layer:
    node: NodeProto
    role: Role
    slots: Slots | None

    @property
    def is_product(self) -> bool:
        return self.role is Role.ACTIVE and self.node.op_type in PRODUCTS

    @property
    def float_inputs(self) -> list[str]:
        return [self.node.input[i] for i in self.slots.inputs] if self.slots else []

    @property
    def float_outputs(self) -> list[str]:
        return [self.node.output[i] for i in self.slots.outputs] if self.slots else []


class Layers:
    """The model's nodes by name and in order, each with its role.

    `varying` tensors depend on the inputs' values. `masked` ones carry a constant beyond fp16's
    range, such as an attention mask, and `faint` ones a constant below it, such as an epsilon.
    Both are clamped whenever they are narrowed.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.boundary = {v.name for graph in graphs(model.proto.graph) for v in graph.output}
        self.varying = {v.name for graph in graphs(model.proto.graph) for v in graph.input}
        self.masked, self.faint = extremes(model, _SELECTING)
        self.by_name: dict[str, Layer] = {}
        self.quantised = _quantised(model)
        for node in model.nodes():
            varies = any(subgraphs(node)) or not self.varying.isdisjoint(reads(node))
            if node.op_type not in SHAPE_READERS and (varies or node.op_type.startswith("Random")):
                self.varying.update(name for name in node.output if name)
            found = None if node.name in self.quantised else slots(model, node)
            if found and node.op_type == "Cast" and not found.inputs:
                # From integers straight to fp16, there would be no place to clamp a mask.
                found = None if node.output[0] in self.masked else found
            if found and (node.op_type in _SELECTING or not found.outputs):
                role = Role.PASSIVE
            else:
                role = Role.ACTIVE if found and varies else Role.FIXED
            self.by_name[node.name] = Layer(node, role, None if role is Role.FIXED else found)
        self.active = [layer for layer in self.by_name.values() if layer.role is Role.ACTIVE]

    def passive_beside(self, layer: Layer) -> list[Layer]:
        """The passive layers that share a tensor with `layer`, and so may take its type."""
        tensors = (*layer.float_inputs, *layer.float_outputs)
        return [each for name in tensors for each in self._passive_at.get(name, ())]

    @cached_property
    def _passive_at(self) -> dict[str, list[Layer]]:
        found = defaultdict(list)
        for layer in self.by_name.values():
            if layer.role is Role.PASSIVE:
                for name in (*layer.float_inputs, *layer.float_outputs):
                    found[name].append(layer)
        return found


def _quantised(model: Model) -> set[str]:
    """Nodes that a runtime fuses into integer kernels, which a Cast would prevent.

    They are the readers of a DequantizeLinear, and the short epilogues that lead from one of
    those to a QuantizeLinear.
    """
    nodes = list(model.nodes())
    dequantised: set[str] = set()
    reached: set[str] = set()
    found: set[str] = set()
    for node in nodes:
        if node.op_type == "DequantizeLinear":
            dequantised.update(node.output)
        elif node.op_type not in SHAPE_READERS and not dequantised.isdisjoint(node.input):
            found.add(node.name)
            moves = node.op_type in ("Transpose", "Reshape")
            (dequantised if moves else reached).update(node.output)
        elif node.op_type not in PRODUCTS and not reached.isdisjoint(node.input):
            reached.update(node.output)
        dequantised.discard("")
        reached.discard("")
    wanted: set[str] = set()
    for node in reversed(nodes):
        if node.op_type == "QuantizeLinear":
            wanted.add(node.input[0])
        elif not wanted.isdisjoint(reached.intersection(node.output)):
            found.add(node.name)
            wanted.update(node.input)
    return found
