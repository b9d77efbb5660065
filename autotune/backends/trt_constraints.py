"""Telling a weakly typed TensorRT network the precision of each layer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from autotune.graph.weights import FP16
from autotune.summary import Recipe


def constrain(trt: Any, network: Any, config: Any, types: Mapping[str, int]) -> Recipe:
    """`types` is by ONNX tensor. A layer that the parser adds follows the layers that read it."""
    if FP16 not in types.values():
        return Recipe(weakly_typed=True)
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    floats = trt.float32, trt.float16
    narrow = {name: kind == FP16 for name, kind in types.items()}
    precisions, output_types = {}, {}
    for layer in map(network.get_layer, reversed(range(network.num_layers))):
        outputs = [layer.get_output(i) for i in range(layer.num_outputs)]
        if not outputs or outputs[0].dtype not in floats:
            continue
        is_narrow = narrow.get(outputs[0].name, False)
        for tensor in filter(None, map(layer.get_input, range(layer.num_inputs))):
            if tensor.name not in types:
                narrow[tensor.name] = is_narrow and narrow.get(tensor.name, True)
        if not is_narrow and layer.type != trt.LayerType.IDENTITY:
            layer.precision = trt.float32
            layer.set_output_type(0, trt.float32)
            precisions[layer.name], output_types[layer.name] = "fp32", ("fp32",)
    return Recipe(
        weakly_typed=True, fp16=True, layer_precisions=precisions, layer_output_types=output_types
    )
