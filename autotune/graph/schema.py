"""Which of a node's tensors may change type together, read from its operator's schema."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import onnx.defs
from onnx import NodeProto, TensorProto

from autotune.graph.model import Model, subgraphs
from autotune.graph.weights import FLOATS

# Their other float inputs are parameters, such as a region or a depth, and not data.
_ONE_DATA_INPUT = {"Resize", "OneHot", "Dropout"}
# They read or define bits, so a change of type changes their meaning.
_BIT_EXACT = {"BitCast", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
_BIT_EXACT |= {"QLinearConv", "QLinearMatMul"}


@dataclass(frozen=True)
class Signature:
    """The type variable of each input and output, and the float types each variable allows."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    allowed: dict[str, frozenset[int]]


@dataclass(frozen=True)
class Slots:
    """The positions that take the node's precision, and the types that they can take."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    allowed: frozenset[int]
    original: int


def signature(model: Model, node: NodeProto) -> Signature | None:
    """None for an operator that ONNX does not define, such as a plugin, and for control flow."""
    if any(subgraphs(node)) or node.domain not in model.opsets:
        return None
    version = model.opsets[node.domain]
    return _signature(node.op_type, version, node.domain, len(node.input), len(node.output))


def slots(model: Model, node: NodeProto) -> Slots | None:
    """None where the node must keep the types that it has."""
    found = signature(model, node)
    known = all(name in model.types for name in (*node.input, *node.output) if name)
    if found is None or not known or node.op_type in _BIT_EXACT:
        return None

    def floats(names: list[str], variables: tuple[str, ...]) -> dict[int, str]:
        return {i: variables[i] for i, n in enumerate(names) if model.types.get(n) in FLOATS}

    inputs = floats(list(node.input), found.inputs)
    outputs = floats(list(node.output), found.outputs)
    if node.op_type in ("Cast", "ConstantOfShape") and outputs:  # the type is an attribute
        return Slots(tuple(inputs), (0,), found.allowed[outputs[0]], model.types[node.output[0]])
    main = next(iter((outputs or inputs).values()), None)
    if main not in found.allowed or main not in inputs.values():
        return None
    original = next(model.types[node.input[i]] for i in inputs if inputs[i] == main)
    moving = {main} | {
        variable
        for i, variable in inputs.items()
        if node.op_type not in _ONE_DATA_INPUT
        and model.types[node.input[i]] == original
        and found.allowed.get(variable, frozenset()) >= found.allowed[main]
    }
    return Slots(
        tuple(i for i in inputs if inputs[i] in moving),
        tuple(i for i in outputs if outputs[i] in moving),
        found.allowed[main],
        original,
    )


@cache
def _signature(
    op_type: str, version: int, domain: str, inputs: int, outputs: int
) -> Signature | None:
    try:
        schema = onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None
    if (inputs and not schema.inputs) or not schema.outputs:
        return None
    spelling = {f"tensor({TensorProto.DataType.Name(t).lower()})": t for t in FLOATS}
    return Signature(
        tuple(schema.inputs[min(i, len(schema.inputs) - 1)].type_str for i in range(inputs)),
        tuple(schema.outputs[min(i, len(schema.outputs) - 1)].type_str for i in range(outputs)),
        {
            constraint.type_param_str: frozenset(
                spelling[name] for name in constraint.allowed_type_strs if name in spelling
            )
            for constraint in schema.type_constraints
        },
    )
