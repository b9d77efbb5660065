"""The rewrite that gives attention's queries, keys and values a linear layer each."""

from __future__ import annotations

from typing import Any

import numpy as np

from autotune.rewrites.attention import attentions, trace_back
from autotune.rewrites.base import Rewrite, Stage
from autotune.rewrites.draft import Draft, Node, is_a
from autotune.rewrites.linear import Linear


class SplitProjections(Rewrite):
    """Replace a linear layer whose result is split into queries, keys and values with three.

    Each part can then have its own precision, scale and bias. TensorRT runs parts of one precision
    as one kernel again. The first part's MatMul keeps the layer's name.
    """

    name = "split_projections"
    description = (
        "Attention's queries, keys and values each got a linear layer of their own, and so a "
        "precision of their own."
    )
    stage = Stage.CANONICAL
    adds_kernels = True

    def apply(self, draft: Draft, settings: Any) -> bool:
        changed = False
        for attention in attentions(draft):
            split = draft.producer(trace_back(draft, attention.queries)[0])
            if split and is_a(split, "Split"):
                changed |= _separate(draft, split)
        return changed


def _separate(draft: Draft, split: Node) -> bool:
    """Give each result of `split` its own columns of the linear layer that `split` reads."""
    whole, reshape = split.inputs[0], draft.producer(split.inputs[0])
    reshape = reshape if is_a(reshape, "Reshape") else None
    layer = Linear.making(draft, reshape.inputs[0] if reshape else whole)
    shape, parts = draft.shapes.get(whole.name), list(split.outputs)
    if layer is None or not shape or split.attrs.get("axis", 0) not in (-1, len(shape) - 1):
        return False
    widths = [draft.shapes.get(part.name, [0])[-1] or 0 for part in parts]
    inner = (layer.product.outputs[0], layer.result, whole)
    if not all(widths) or sum(widths) != layer.weight.shape[1]:
        return False
    if any(len(tensor.outputs) > 1 or tensor.name in draft.kept for tensor in inner):
        return False

    product, x, weight, bias = layer.product, layer.input, layer.weight, layer.bias
    ends = np.cumsum(widths)
    for part, columns, width in zip(parts, map(slice, ends - widths, ends), widths, strict=True):
        matrix = draft.derived(
            f"{product.name}/weight",
            (weight.shape[0], width),
            lambda columns=columns: weight.array()[:, columns],  # type: ignore[misc]
        )
        result = draft.add_before(product, "MatMul", x, matrix)
        last = result.inputs[0]
        if layer.add:
            offsets = draft.constant(f"{last.name}/bias", bias[columns].astype(np.float32))
            last = draft.add_after(last, "Add", offsets)
        if reshape:
            target = _with_last_size(draft, reshape, width)
            last = draft.add_before(reshape, "Reshape", result, target, **reshape.attrs).inputs[0]
        split.outputs.remove(part)
        last.outputs[0] = part
    for node in filter(None, (split, reshape, layer.add, product)):
        draft.remove(node)
    return True


def _with_last_size(draft: Draft, reshape: Node, size: int) -> Any:
    """Return the target of `reshape`, with `size` as its last element."""
    target, wish = reshape.inputs[1], f"{reshape.name}/shape"
    if known := draft.weights.get(target.name):
        return draft.constant(wish, np.array([*known.array()[:-1], size], np.int64))
    start, end, last = (draft.constant(wish, np.array([n], np.int64)) for n in (0, -1, size))
    leading = draft.add_before(reshape, "Slice", target, start, end)
    return draft.add_before(reshape, "Concat", leading, last, axis=0)
