"""Finding where a model picks by score (TopK, ArgMax, ArgMin), and cutting it there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import ModelProto, NodeProto, TensorProto, helper

from autotune.graph.model import Model, int_attribute, reads
from autotune.graph.roles import SHAPE_READERS

_SAME_ELEMENTS = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}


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


def find_selections(model: Model) -> list[Selection]:
    """Those of the main graph whose picks feed no further selection."""
    nodes = list(model.proto.graph.node)
    outputs = [spec.name for spec in model.outputs]
    picking = [
        (node, node.output[-1])
        for node in nodes
        if node.op_type in ("ArgMax", "ArgMin") or (node.op_type == "TopK" and node.output[-1])
    ]
    found = []
    for node, picks in picking:
        after = _dependents(nodes, {picks})
        if any(other.input[0] in after for other, _ in picking) or after.isdisjoint(outputs):
            continue
        top_k = node.op_type == "TopK"
        scores = {node.input[0], *(node.output[:1] if top_k else ())}
        for other in reversed(nodes):
            if other.op_type in _SAME_ELEMENTS and other.output[0] in scores:
                scores.add(other.input[0])
        carrying = _copies(nodes, scores, _SAME_ELEMENTS | {"ReduceMax", "ReduceMin", "Transpose"})
        for other in nodes:
            if other.op_type in ("GatherElements", "Gather") and other.input[0] in scores:
                carrying |= _copies(nodes, {other.output[0]}, _SAME_ELEMENTS)
        shown = _copies(nodes, {picks}, _SAME_ELEMENTS)
        found.append(
            Selection(
                node.input[0],
                picks,
                int_attribute(node, "axis", -1 if top_k else 0),
                node.op_type != "ArgMin" and bool(int_attribute(node, "largest", 1)),
                *(tuple(n for n in outputs if n in names) for names in (shown, carrying, after)),
            )
        )
    return found


def with_given_picks(model: Model, selections: Sequence[Selection]) -> Model:
    """The whole model, but with the picks as inputs."""
    picks = {selection.picks for selection in selections}
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    types = dict(model.types)
    for node in proto.graph.node:
        for index, name in enumerate(node.output):
            if name in picks:
                node.output[index] = f"{name}/unused picks"
                types[node.output[index]] = TensorProto.INT64
                proto.graph.input.append(helper.make_tensor_value_info(name, types[name], None))
    return Model(proto, model.weights, types, model.shapes)


def after_picks(model: Model, selections: Sequence[Selection]) -> Model:
    """Only what depends on the picks. They, and all else that it reads, are its inputs."""
    picks = [selection.picks for selection in selections]
    after = _dependents(list(model.proto.graph.node), set(picks))
    derived = after.difference(picks)
    nodes = [node for node in model.proto.graph.node if not derived.isdisjoint(node.output)]
    outer = {name for node in model.proto.graph.node for name in node.output}
    outer |= {spec.name for spec in model.inputs}
    read = [name for node in nodes for name in reads(node)]
    inputs = dict.fromkeys([*picks, *(n for n in read if n in outer and n not in after)])
    graph = helper.make_graph(
        nodes,
        "after picks",
        [helper.make_tensor_value_info(name, model.types.get(name, 0), None) for name in inputs],
        [value for value in model.proto.graph.output if value.name in after],
    )
    proto = ModelProto(
        ir_version=model.proto.ir_version, opset_import=model.proto.opset_import, graph=graph
    )
    return Model(proto, {n: model.weights[n] for n in read if n in model.weights}, model.types)


def _dependents(nodes: Sequence[NodeProto], tensors: set[str]) -> set[str]:
    found = set(tensors)
    for node in nodes:
        if node.op_type not in SHAPE_READERS and not found.isdisjoint(reads(node)):
            found.update(name for name in node.output if name)
    return found


def _copies(nodes: Sequence[NodeProto], tensors: set[str], through: set[str]) -> set[str]:
    found = set(tensors)
    for node in nodes:
        if node.op_type in through and node.input[0] in found:
            found.add(node.output[0])
    return found
