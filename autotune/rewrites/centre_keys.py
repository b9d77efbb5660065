"""The rewrite that centres attention's keys on zero."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from autotune.ir.model import Model
from autotune.ir.weights import Weight
from autotune.rewrites.attention import MOVES, Attention, attentions
from autotune.rewrites.base import Rewrite, Stage
from autotune.rewrites.draft import Draft, Tensor, is_a
from autotune.rewrites.linear import Linear
from autotune.spec.packing import FP16_VALUES, pack, unpack
from autotune.spec.tensors import Array, Tensors


class CentreKeys(Rewrite):
    """Replace the bias of attention's keys with the one that gives them a mean of zero.

    A vector that is added to every key adds one number to each row of scores, which Softmax
    ignores. Any bias is therefore exact, and this one keeps the keys and the scores, and so their
    rounding errors, smallest. Keys that are rotated, joined to a cache or output are left alone.

    The settings give each layer's new bias in fp16, with a NaN for each column that is no key.
    """

    name = "centre_keys"
    description = (
        "Attention's keys were centred on zero, which Softmax cannot see, and which shrinks the "
        "rounding of its scores."
    )
    stage = Stage.CANONICAL
    adds_kernels = True
    settings_type = dict[str, Annotated[str, Field(pattern=FP16_VALUES)]]

    def apply(self, draft: Draft, settings: Mapping[str, str]) -> bool:
        changed = False
        for product in draft.nodes("MatMul"):
            layer, bias = Linear.at(draft, product), unpack(settings.get(product.name, ""))
            if layer and bias.shape == layer.weight.shape[1:]:
                layer.set_bias(np.where(np.isnan(bias), layer.bias, bias))
                changed = True
        return changed

    def settings_for(self, model: Model, samples: Sequence[Tensors]) -> dict[str, str]:
        """Find the columns that are keys, and take their means, on the first sample."""
        from autotune.cpu.session import CpuModel  # loading an engine does without ONNX Runtime

        draft = Draft(model)
        by_keys = {attention.keys.name: attention for attention in attentions(draft)}
        layers = filter(None, (Linear.at(draft, product) for product in draft.nodes("MatMul")))
        exits = [(layer, list(_exits(draft, layer.result))) for layer in layers]
        exits = [(layer, names) for layer, names in exits if by_keys.keys() & names]
        if not exits:
            return {}
        products = {layer.product.name: layer.product.outputs[0].name for layer, _ in exits}
        unbiased = CpuModel(model, list(products.values()))(samples[0])
        for layer, _ in exits:
            _number_columns(layer)
        numbers = CpuModel(draft.finish(), [n for _, names in exits for n in names])(samples[0])

        biases = {}
        for layer, names in exits:
            keys = [n for n in names if n in by_keys and _cancels(draft, by_keys[n], numbers[n])]
            columns = np.arange(layer.weight.shape[1])
            is_key = _among(columns, [numbers[name] for name in keys])
            is_key &= ~_among(columns, [numbers[name] for name in names if name not in keys])
            rows = unbiased[products[layer.product.name]].reshape(-1, len(columns))
            if is_key.any() and rows.size and np.isfinite(rows).all():
                biases[layer.product.name] = pack(np.where(is_key, -rows.mean(0, float), np.nan))
        return biases


def _exits(draft: Draft, tensor: Tensor) -> Iterator[str]:
    """Yield each rearrangement of `tensor` that something computes with, or that is kept."""
    readers = draft.readers(tensor)
    moves = [node for node in readers if is_a(node, *MOVES) and node.inputs[0] is tensor]
    if len(moves) < len(readers) or tensor.name in draft.kept:
        yield tensor.name
    for moved in (result for node in moves for result in node.outputs):
        yield from _exits(draft, moved)


def _number_columns(layer: Linear) -> None:
    """Make each value of the layer's result its column's number, to show where the columns go."""
    shape = layer.weight.shape
    zeros = Weight(layer.weight.data_type, shape, lambda: np.zeros(shape, np.float32))
    layer.product.inputs[1] = layer.draft.constant(f"{layer.product.name}/zeros", zeros)
    layer.set_bias(np.arange(shape[1]))


def _cancels(draft: Draft, attention: Attention, columns: Array) -> bool:
    """Return whether Softmax runs over positions that all come from the same `columns`."""
    axis = attention.softmax.attrs.get("axis", -1 if draft.opset >= 13 else 1)
    if axis not in (-1, columns.ndim - 1) or draft.only_reader(attention.keys) is None:
        return False
    return columns.ndim > 1 and columns.shape[-1] > 1 and bool((columns == columns[..., :1]).all())


def _among(columns: Array, arrays: Sequence[Array]) -> Array:
    return np.isin(columns, [number for array in arrays for number in np.unique(array)])
