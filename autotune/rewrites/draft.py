"""The graph that a rewrite edits: a `Model` as an onnx-graphsurgeon graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import onnx_graphsurgeon as gs

from autotune.ir.infer import infer_types
from autotune.ir.layers import SHAPE_READERS, Layers
from autotune.ir.model import Model, Names, reads, subgraphs, tensor_names, used_weights, walk
from autotune.ir.surgeon import to_graph, to_proto
from autotune.ir.weights import Weight
from autotune.spec.formats import FP32
from autotune.spec.tensors import Array, Shape

Tensor: TypeAlias = gs.Variable
Node: TypeAlias = gs.Node

TO_THE_END = int(np.iinfo(np.int32).max)
"""The end of a Slice that takes the rest of an axis."""


class Draft:
    """A graph that is being edited, with the questions and edits that rewrites share.

    Constants stay in `weights`, outside the graph, so graphsurgeon never copies one. `origins`
    maps each new node to the node of the model that it stands for.

    A rewrite must leave the `kept` tensors with their names and values: the model's outputs, the
    policy's barriers, and what a subgraph reads. `precisions` has the policy's choice for each
    layer, and is empty before the search. A new layer takes the precision of its origin, unless
    the rewrite enters another there.
    """

    def __init__(
        self,
        model: Model,
        barriers: Collection[str] = (),
        precisions: Mapping[str, str] | None = None,
    ) -> None:
        self.source, self.opset, self.precisions = model, model.opsets[""], dict(precisions or {})
        self.proto = deepcopy(model.proto)
        self.graph = to_graph(self.proto)
        self.weights, self.origins = dict(model.weights), dict(model.origins)
        self.types, self.shapes = dict(model.types), dict(model.shapes)
        infer_types(Model(self.proto, self.weights, self.types, self.shapes))
        self.tensor_names = Names([*tensor_names(model.proto.graph), *model.weights])
        self.node_names = Names(node.name for node in model.nodes())
        self.kept = {*barriers, *(value.name for value in model.proto.graph.output)}
        self.kept.update(
            name for node in model.nodes() if any(subgraphs(node)) for name in reads(node)
        )

    @cached_property
    def layers(self) -> Layers:
        """The layers of the model as it was before any edit."""
        return Layers(self.source)

    def nodes(self, *operators: str) -> list[Node]:
        """Return the main graph's nodes that have one of these standard operators, in order."""
        return [node for node in self.graph.nodes if is_a(node, *operators)]

    def producer(self, tensor: Tensor) -> Node | None:
        """Return the node that computes `tensor`, or None for an input or a constant."""
        return tensor.inputs[0] if tensor.inputs else None

    def readers(self, tensor: Tensor) -> list[Node]:
        """Return the nodes that read the values of `tensor`, once for each time that they do."""
        return [node for node in tensor.outputs if node.op not in SHAPE_READERS]

    def only_reader(self, tensor: Tensor) -> Node | None:
        """Return the node that reads `tensor`, if nothing else depends on its values."""
        readers = self.readers(tensor)
        return readers[0] if len(readers) == 1 and tensor.name not in self.kept else None

    def fp32_constant(self, tensor: Tensor) -> Weight | None:
        """Return the constant, if it is in fp32. Narrower ones cannot absorb a factor exactly."""
        weight = self.weights.get(tensor.name)
        return weight if weight and weight.data_type == FP32 else None

    def variable(self, wish: str, data_type: int) -> Tensor:
        """Return a new tensor, which is named `wish` if that name is free."""
        tensor = gs.Variable(self.tensor_names.fresh(wish))
        self.types[tensor.name] = data_type
        return tensor

    def constant(self, wish: str, values: Weight | Array) -> Tensor:
        """Return a new constant tensor."""
        weight = values if isinstance(values, Weight) else Weight.of(values)
        tensor = self.variable(wish, weight.data_type)
        self.weights[tensor.name], self.shapes[tensor.name] = weight, weight.shape
        return tensor

    def integers(self, node: Node, *values: int) -> Tensor:
        """Return a new constant that lists sizes, axes or indices, and is named after `node`."""
        return self.constant(f"{node.name}/ints", np.array(values, np.int64))

    def derived(self, wish: str, shape: Shape, compute: Callable[[], Array]) -> Tensor:
        """Return a new fp32 constant that is computed when it is read, and so takes no memory."""
        return self.constant(
            wish, Weight(FP32, shape, lambda: np.asarray(compute(), np.float32, order="C"))
        )

    def add_before(self, node: Node, op: str, *inputs: Tensor, **attributes: Any) -> Tensor:
        """Add a node in front of `node`, and return its result, of the first input's type."""
        result = self.variable(f"{node.name}/{op}_output", self.types[inputs[0].name])
        self.insert(node, 0, self.new_node(node, op, list(inputs), [result], attributes))
        return result

    def add_after(self, node: Node, op: str, *operands: Tensor, **attributes: Any) -> Node:
        """Add a node that reads the result of `node` and `operands`, and takes that result over."""
        result = node.outputs[0]
        node.outputs[0] = inner = self.variable(f"{node.name}/result", self.types[result.name])
        added = self.new_node(node, op, [inner, *operands], [result], attributes)
        self.insert(node, 1, added)
        return added

    def new_node(
        self, origin: Node, op: str, inputs: list[Tensor], outputs: list[Tensor], attributes: Any
    ) -> Node:
        """Return a node that stands for `origin` and is named after it, but is not yet placed."""
        name = self.node_names.fresh(f"{origin.name}/{op}")
        self.origins[name] = self.origins.get(origin.name, origin.name)
        return gs.Node(op, name, dict(attributes), inputs, outputs)

    def insert(self, beside: Node, offset: int, node: Node) -> None:
        """Place `node` in front of `beside` for an offset of 0, and behind it for 1."""
        self.graph.nodes.insert(self._position(beside) + offset, node)

    def bypass(self, node: Node, tensor: Tensor) -> None:
        """Remove `node`, and give its readers `tensor` in place of its result."""
        _redirect(node.outputs[0], tensor)
        self.remove(node)

    def absorb(self, node: Node, follower: Node) -> None:
        """Remove `follower`, whose work `node` now does. Both results must have one shape."""
        result = follower.outputs[0]
        self.remove(follower)
        _redirect(node.outputs[0], result)
        node.outputs[0] = result

    def remove(self, node: Node) -> None:
        """Take `node` out of the graph."""
        node.inputs.clear()
        node.outputs.clear()
        del self.graph.nodes[self._position(node)]

    def finish(self) -> Model:
        """Return the edited model."""
        for node in self.graph.nodes:
            _drop_empty_lists(node)
        graph = self.proto.graph
        graph.ClearField("node")
        graph.node.extend(to_proto(self.graph, check_types=False).graph.node)
        notes = {node.name: node.metadata_props for node in self.source.nodes()}
        for node in walk(graph):  # graphsurgeon drops the notes that name PyTorch's modules
            node.metadata_props.extend(notes.get(self.origins.get(node.name, node.name), ()))
        for entry in self.proto.opset_import:
            if not entry.domain:
                entry.version = self.opset
        weights = used_weights(graph, self.weights)
        return Model(self.proto, weights, self.types, self.shapes, self.origins)

    def _position(self, node: Node) -> int:
        return next(index for index, other in enumerate(self.graph.nodes) if other is node)


def is_a(node: Node | None, *operators: str) -> bool:
    """Return whether there is a node, and it has one of these standard operators."""
    return node is not None and not node.domain and node.op in operators


def other_operand(node: Node, tensor: Tensor) -> Tensor:
    """Return the input of a binary operator that is not `tensor`."""
    return node.inputs[1] if node.inputs[0] is tensor else node.inputs[0]


def _redirect(old: Tensor, new: Tensor) -> None:
    for reader in list(old.outputs):
        reader.inputs = [new if tensor is old else tensor for tensor in reader.inputs]


def _drop_empty_lists(node: Node) -> None:
    """Remove the attributes that are empty lists, which graphsurgeon cannot export."""
    for name, value in list(node.attrs.items()):
        if isinstance(value, gs.Graph):
            for inner in value.nodes:
                _drop_empty_lists(inner)
        elif isinstance(value, list) and not value:
            del node.attrs[name]
