"""The rewrite that writes a convolution whose stride is its kernel as a MatMul."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from autotune.rewrites.base import Rewrite, Stage
from autotune.rewrites.draft import Draft, Node, Tensor


class MultiplyPatches(Rewrite):
    """Cut the input of each such convolution into patches, and multiply those by its weights.

    The patches do not overlap, so no value is copied twice. The MatMul keeps the convolution's
    name. The input's spatial axes must have fixed sizes that the kernel divides.
    """

    name = "multiply_patches"
    description = (
        "Each convolution whose stride is its kernel became a MatMul over patches, which has "
        "faster kernels and more accurate forms."
    )
    stage = Stage.CANONICAL
    adds_kernels = True

    def apply(self, draft: Draft, settings: Any) -> bool:
        grids = [(conv, grid) for conv in draft.nodes("Conv") if (grid := _grid(draft, conv))]
        for conv, grid in grids:
            _multiply(draft, conv, grid)
        return bool(grids)


def _grid(draft: Draft, conv: Node) -> list[int]:
    """Return how many patches there are along each spatial axis, or nothing if they overlap."""
    weight, sizes = draft.fp32_constant(conv.inputs[1]), draft.shapes.get(conv.inputs[0].name, ())
    if weight is None or len(sizes) != len(weight.shape):
        return []
    kernel, attrs = list(weight.shape[2:]), conv.attrs
    tiles = list(attrs.get("strides", ())) == kernel and math.prod(kernel) > 1
    plain = attrs.get("group", 1) == 1 == max(attrs.get("dilations", [1]))
    if not tiles or not plain or any(attrs.get("pads", ())):
        return []
    grid = [size // k for size, k in zip(sizes[2:], kernel, strict=True) if size and not size % k]
    return grid if len(grid) == len(kernel) else []


def _multiply(draft: Draft, conv: Node, grid: list[int]) -> None:
    def shape(*sizes: int) -> Tensor:
        return draft.constant(f"{conv.name}/shape", np.array(sizes, np.int64))

    weight, bias = draft.weights[conv.inputs[1].name], conv.inputs[2:]
    filters, channels, *kernel = weight.shape
    length, rank = channels * math.prod(kernel), 2 + 2 * len(kernel)
    cuts = [size for pair in zip(grid, kernel, strict=True) for size in pair]
    x = draft.add_before(conv, "Reshape", conv.inputs[0], shape(0, channels, *cuts))
    x = draft.add_before(conv, "Transpose", x, perm=[0, *range(2, rank, 2), *range(1, rank, 2)])
    x = draft.add_before(conv, "Reshape", x, shape(0, math.prod(grid), length))
    matrix = draft.derived(
        f"{conv.name}/weight", (length, filters), lambda: weight.array().reshape(filters, -1).T
    )
    conv.op, conv.attrs, conv.inputs = "MatMul", {}, [x, matrix]
    last = draft.add_after(conv, "Add", *bias) if bias and bias[0].name else conv
    last = draft.add_after(last, "Transpose", perm=[0, 2, 1])
    draft.add_after(last, "Reshape", shape(0, filters, *grid))
