"""Finding where a model picks by score (TopK, ArgMax, ArgMin), and cutting it there."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass

from onnx import ModelProto, NodeProto, TensorProto, helper

from autotune.graph.layers import SHAPE_READERS
from autotune.graph.model import Model, int_attribute, reads

_SAME_ELEMENTS = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_KEEP_SCORES = _SAME_ELEMENTS | {"Transpose", "Concat", "ReduceMax", "ReduceMin"}
_KEEP_SCORES |= {"Gather", "GatherElements", "GatherND"}


@dataclass(frozen=True)
class Selection:
    scores: str
    picks: str
    axis: int
    largest: bool
    shown_as: tuple[str, ...]
    """The outputs that hold the picks themselves."""
    carriers: tuple[str, ...]
    """The outputs that hold the scores, or the picked ones."""
    affects: tuple[str, ...]
    """The outputs whose values depend on the picks."""
    ordered: tuple[str, ...]
    """Those of them that no later TopK shuffles."""
    follows: bool
    """Whether its scores depend on an earlier selection's picks."""

    @property
    def own_picks(self) -> str:
        """What the node itself picks, in a graph where `picks` is an input."""
        return f"{self.picks}/own picks"


def find_selections(model: Model) -> list[Selection]:
    """Those of the main graph that can show in its outputs, in graph order."""
    nodes = list(model.proto.graph.node)
    outputs = [spec.name for spec in model.outputs]
    picking = [
        (node, _dependents(nodes, {node.output[-1]}))
        for node in nodes
        if node.op_type in ("ArgMax", "ArgMin", "TopK") and not node.domain
    ]
    found: list[Selection] = []
    downstream: set[str] = set()
    for node, after in picking:
        ordered = after.difference(
            *(later for n, later in picking if n.op_type == "TopK" and n.input[0] in after)
        )
        if ordered.isdisjoint(outputs):
            continue
        picks, top_k = node.output[-1], node.op_type == "TopK"
        shown = _copies(nodes, {picks}, _SAME_ELEMENTS)
        kinds = shown, _carrying(nodes, node), after, ordered
        shown_as, carriers, affects, in_order = (tuple(n for n in outputs if n in k) for k in kinds)
        found.append(
            Selection(
                node.input[0],
                picks,
                int_attribute(node, "axis", -1 if top_k else 0),
                node.op_type != "ArgMin" and bool(int_attribute(node, "largest", 1)),
                shown_as,
                carriers,
                affects,
                in_order,
                follows=node.input[0] in downstream,
            )
        )
        downstream |= after
    return found


def with_given_picks(model: Model, selections: Sequence[Selection]) -> Model:
    """The whole model, but with the picks as inputs."""
    own = {selection.picks: selection.own_picks for selection in selections}
    proto = deepcopy(model.proto)
    types = {**model.types, **dict.fromkeys(own.values(), TensorProto.INT64)}
    for node in proto.graph.node:
        node.output[:] = [own.get(name, name) for name in node.output]
    proto.graph.input.extend(helper.make_tensor_value_info(n, TensorProto.INT64, None) for n in own)
    return Model(proto, model.weights, types, model.shapes)


def after_picks(model: Model, selections: Sequence[Selection]) -> Model:
    """Only what depends on the picks. They, and all else that it reads, are its inputs.

    It also yields the scores and the own picks of each selection that follows another.
    """
    whole = with_given_picks(model, selections).proto.graph
    picks = [selection.picks for selection in selections]
    after = _dependents(list(whole.node), set(picks))
    nodes = [node for node in whole.node if not after.isdisjoint(node.output)]
    outer = {name for node in whole.node for name in node.output}
    outer |= {spec.name for spec in model.inputs}
    read = [name for node in nodes for name in reads(node)]
    inputs = dict.fromkeys([*picks, *(n for n in read if n in outer and n not in after)])
    outputs = [value.name for value in whole.output if value.name in after]
    outputs += [name for s in selections if s.follows for name in (s.scores, s.own_picks)]
    graph = helper.make_graph(
        nodes,
        "after picks",
        [helper.make_tensor_value_info(name, model.types.get(name, 0), None) for name in inputs],
        [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(outputs)],
    )
    proto = ModelProto(
        ir_version=model.proto.ir_version, opset_import=model.proto.opset_import, graph=graph
    )
    return Model(proto, {n: model.weights[n] for n in read if n in model.weights}, model.types)


def _carrying(nodes: Sequence[NodeProto], picker: NodeProto) -> set[str]:
    """The tensors that hold a node's scores, all of them or those that were picked."""
    scores = {picker.input[0], *picker.output[:-1]}
    for node in reversed(nodes):
        if node.op_type in _SAME_ELEMENTS | {"Transpose"} and node.output[0] in scores:
            scores.add(node.input[0])
    return _copies(nodes, scores, _KEEP_SCORES)


def _dependents(nodes: Sequence[NodeProto], tensors: set[str]) -> set[str]:
    found = set(tensors)
    for node in nodes:
        if node.op_type not in SHAPE_READERS and not found.isdisjoint(reads(node)):
            found.update(name for name in node.output if name)
    return found


def _copies(nodes: Sequence[NodeProto], tensors: set[str], through: set[str]) -> set[str]:
    found = set(tensors)
    for node in nodes:
        data = node.input if node.op_type == "Concat" else node.input[:1]
        if node.op_type in through and not found.isdisjoint(data):
            found.add(node.output[0])
    return found
