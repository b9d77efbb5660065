"""Following constants that fp16 cannot hold, such as masks and epsilons, through the graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

import numpy as np
from onnx import NodeProto, numpy_helper

from autotune.graph.model import Model
from autotune.graph.weights import FLOATS, FP16, limits, magnitude

_ARITHMETIC: dict[str, Callable[..., np.float64]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Reciprocal": np.reciprocal,
    "Neg": np.negative,
    "Identity": np.positive,
    "Cast": np.positive,
}


def extremes(model: Model, selecting: Collection[str]) -> tuple[set[str], set[str]]:
    """The tensors that carry a constant too large for fp16, and those with one too small.

    `selecting` operators pass both on. A large one also survives sums and products.
    """
    smallest, largest = limits(FP16)
    sizes = {**model.magnitudes, **dict(_computed_sizes(model))}
    large = {name for name, size in sizes.items() if size > largest}
    small = {name for name, size in sizes.items() if 0 < size < smallest}
    for node in model.nodes():
        outputs = [n for n in node.output if model.types.get(n) in FLOATS and n not in sizes]
        own = attribute_magnitudes(node)
        selects = node.op_type in selecting
        holds = node.op_type != "Clip" and max(own, default=0) > largest
        carries = selects or node.op_type in ("Add", "Sub", "Mul", "Sum")
        if holds or (carries and not large.isdisjoint(node.input)):
            large.update(outputs)
        if any(0 < size < smallest for size in own) or (
            selects and not small.isdisjoint(node.input)
        ):
            small.update(outputs)
    return large, small


def attribute_magnitudes(node: NodeProto) -> list[float]:
    """The sizes of the values that a node holds in attributes and copies into its output."""
    if node.op_type in ("Constant", "ConstantOfShape"):
        tensors = [a.t for a in node.attribute if a.t.data_type in FLOATS]
        return [magnitude(numpy_helper.to_array(tensor)) for tensor in tensors]
    if node.op_type in ("Pad", "Clip"):
        return [abs(a.f) for a in node.attribute if a.type == a.FLOAT]
    return []


def _computed_sizes(model: Model) -> Iterator[tuple[str, float]]:
    """Scalars that an exporter left as arithmetic on constants, such as `10 ** -12`."""
    values = {
        name: np.float64(weight.array().item())
        for name, weight in model.weights.items()
        if weight.size == 1 and weight.array().dtype.kind in "fiu"
    }
    for node in model.nodes():
        function = None if node.domain else _ARITHMETIC.get(node.op_type)
        known = all(name in values for name in node.input)
        if function and known and model.types.get(node.output[0]) in FLOATS:
            with np.errstate(all="ignore"):
                values[node.output[0]] = function(*(values[name] for name in node.input))
            yield node.output[0], magnitude(np.array(values[node.output[0]]))
