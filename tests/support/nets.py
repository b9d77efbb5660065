"""Small ONNX models for tests."""

from __future__ import annotations

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper


def net(text, opset=17, **weights):
    """A model from ONNX's text syntax, such as `g (float[2] x) => (float[2] y) { y = Relu(x) }`.

    Keyword arguments become initializers. Each node is named after its first output.
    """
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]>\n{text}')
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    return model


def mlp(widths=(16, 32, 8), batch=4, seed=0, opset=17):
    """`x` to `y` through `matmul0`, `add0`, `relu0`, `matmul1`, ... A named batch is dynamic."""
    rng = np.random.default_rng(seed)
    nodes, weights, current = [], [], "x"
    for i, (rows, columns) in enumerate(itertools.pairwise(widths)):
        last = i == len(widths) - 2
        weights += [
            numpy_helper.from_array(normal(rng, rows, columns) / np.float32(rows**0.5), f"w{i}"),
            numpy_helper.from_array(normal(rng, columns) / np.float32(10), f"b{i}"),
        ]
        steps = [("MatMul", [f"w{i}"]), ("Add", [f"b{i}"])] + ([] if last else [("Relu", [])])
        for op, others in steps:
            name = f"{op.lower()}{i}"
            output = "y" if last and op == "Add" else f"{name}_out"
            nodes.append(helper.make_node(op, [current, *others], [output], name))
            current = output
    graph = helper.make_graph(
        nodes,
        "mlp",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [batch, widths[0]])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [batch, widths[-1]])],
        weights,
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def samples_for(model, count=1, seed=0):
    """Normal values for each input, with 2 for every dynamic axis."""
    rng = np.random.default_rng(seed)

    def one(value):
        kind = value.type.tensor_type
        shape = [dim.dim_value or 2 for dim in kind.shape.dim]
        return normal(rng, *shape).astype(helper.tensor_dtype_to_np_dtype(kind.elem_type))

    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constants]
    return [{value.name: one(value) for value in inputs} for _ in range(count)]


def saved(model, folder, name="model.onnx"):
    onnx.save(model, folder / name)
    return folder / name
