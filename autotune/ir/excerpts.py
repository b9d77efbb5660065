"""Cutting a graph open: more outputs, a part of its nodes, or inner tensors fed from outside."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace

from onnx import NodeProto, helper

from autotune.ir.model import Model, Names, reads, tensor_names, used_weights
from autotune.ir.weights import Weight
from autotune.spec.tensors import Tensors, is_float


def with_outputs(model: Model, ranks: Mapping[str, int]) -> Model:
    """Return a copy that also outputs these tensors, which have these ranks."""
    proto = deepcopy(model.proto)
    present = {value.name for value in proto.graph.output}
    proto.graph.output.extend(
        helper.make_tensor_value_info(name, model.types[name], [None] * rank)
        for name, rank in ranks.items()
        if name not in present
    )
    return replace(model, proto=proto)


def with_given(model: Model, given: Collection[str]) -> tuple[Model, dict[str, str]]:
    """Return a copy in which the tensors `given` are inputs, and its output for each of them.

    That output holds what the tensor's own node makes of the given tensors before it.
    """
    proto, types = deepcopy(model.proto), dict(model.types)
    graph, names = proto.graph, Names([*tensor_names(proto.graph), *model.weights])
    computed = {name: names.fresh(f"{name}/computed") for name in given}
    for node in graph.node:
        node.output[:] = [computed.get(name, name) for name in node.output]
    del graph.output[:], graph.value_info[:]
    for name, output in computed.items():
        types[output] = types[name]
        graph.input.append(helper.make_tensor_value_info(name, types[name], None))
        graph.output.append(helper.make_tensor_value_info(output, types[name], None))
    return replace(model, proto=proto, types=types), computed


class Ancestry:
    """An index of `nodes` by their outputs, for finding those that a tensor is computed from."""

    def __init__(self, nodes: Iterable[NodeProto]) -> None:
        self._nodes = list(nodes)
        self._producer = {name: i for i, node in enumerate(self._nodes) for name in node.output}

    def of(self, tensors: Iterable[str], stop_at: Collection[str] = ()) -> list[NodeProto]:
        """Return the nodes that compute `tensors`, in the graph's order.

        Where a node reads a tensor in `stop_at`, the walk does not go on to that tensor's producer.
        """
        wanted, needed = list(tensors), set()
        while wanted:
            index = self._producer.get(wanted.pop())
            if index is not None and index not in needed:
                needed.add(index)
                wanted += [name for name in reads(self._nodes[index]) if name not in stop_at]
        return [self._nodes[index] for index in sorted(needed)]


def excerpt(model: Model, nodes: Sequence[NodeProto], inputs: Tensors, outputs: Tensors) -> Model:
    """Return the model of `nodes` alone, for the shapes of those arrays.

    An integer that the whole model computes may be a size, so it becomes a constant.
    """
    proto, original = deepcopy(model.proto), {spec.name for spec in model.inputs}
    graph, weights = proto.graph, dict(model.weights)
    del graph.node[:], graph.input[:], graph.output[:], graph.value_info[:]
    graph.node.extend(nodes)
    for values, arrays in ((graph.input, inputs), (graph.output, outputs)):
        for name, array in arrays.items():
            if is_float(array.dtype) or name in original:
                values.append(helper.make_tensor_value_info(name, model.types[name], array.shape))
            else:
                weights[name] = Weight.of(array)
    shapes = {name: array.shape for name, array in (inputs | outputs).items()}
    weights = used_weights(graph, weights)
    return replace(model, proto=proto, weights=weights, shapes=model.shapes | shapes)
