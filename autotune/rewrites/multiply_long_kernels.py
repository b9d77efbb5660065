"""The rewrite that writes a one-dimensional convolution with a long kernel as a MatMul."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from autotune.rewrites.base import Rewrite, Stage
from autotune.rewrites.draft import TO_THE_END, Draft, Node
from autotune.spec.tensors import Array

_MOST_FAST_TAPS = 32  # beyond which TensorRT's convolutions fall back on far slower kernels
_FEWEST_CHANNELS = 8  # in a group, for a product that tensor cores do well


class MultiplyLongKernels(Rewrite):
    """Cut each such kernel of `k` taps into about `√k` runs, and apply them all in one MatMul.

    The MatMul reads windows of the input that are one run long. Each run's results are then shifted
    to its place in the kernel, and added up. That copies each value about `2√k` times, where
    windows of the kernel's whole length would copy it `k` times. The MatMul keeps the
    convolution's name.
    """

    name = "multiply_long_kernels"
    description = (
        "Each convolution with a long kernel became a MatMul over short windows, which has far "
        "faster kernels."
    )
    stage = Stage.CANONICAL
    runtimes = ("tensorrt",)
    adds_kernels = True

    def apply(self, draft: Draft, settings: Any) -> bool:
        long = [conv for conv in draft.nodes("Conv") if _is_long(draft, conv)]
        for conv in long:
            _multiply(draft, conv)
        return bool(long)


def _is_long(draft: Draft, conv: Node) -> bool:
    weight, attrs = draft.fp32_constant(conv.inputs[1]), conv.attrs
    if weight is None or len(weight.shape) != 3 or draft.opset < 11:
        return False
    _, channels, taps = weight.shape
    steps = [*attrs.get("strides", ()), *attrs.get("dilations", ())]
    is_plain = set(steps) <= {1} and attrs.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    return is_plain and taps > _MOST_FAST_TAPS and channels >= _FEWEST_CHANNELS


def _multiply(draft: Draft, conv: Node) -> None:
    """Replace `conv`. Between the two Transposes the axes are group, batch, time and channel."""
    add, ints = partial(draft.add_before, conv), partial(draft.integers, conv)
    weight, bias = draft.weights[conv.inputs[1].name], conv.inputs[2:]
    (filters, channels, taps), groups = weight.shape, conv.attrs.get("group", 1)
    run = math.ceil(math.sqrt(taps))
    runs, width = math.ceil(taps / run), filters // groups
    before, after = conv.attrs.get("pads", (0, 0))

    x = add("Reshape", conv.inputs[0], ints(0, groups, channels, -1))
    x = add("Transpose", x, perm=[1, 0, 3, 2])
    x = add("Pad", x, ints(0, 0, before, 0, 0, 0, after + runs * run - taps, 0))
    shifted = [
        add("Slice", x, ints(i), ints(i + 1 - run or TO_THE_END), ints(2)) for i in range(run)
    ]
    windows = add("Concat", *shifted, axis=3)
    sizes = add("Shape", windows)
    draft.types[sizes.name] = TensorProto.INT64
    sizes = add("Concat", add("Slice", sizes, ints(0), ints(3)), ints(runs * width), axis=0)
    rows = add("Reshape", windows, ints(groups, -1, run * channels))
    shape = groups, run * channels, runs * width
    matrix = draft.derived(
        f"{conv.name}/weight", shape, lambda: _by_run(weight.array(), groups, runs, run)
    )
    conv.op, conv.attrs, conv.inputs = "MatMul", {}, [rows, matrix]

    products = draft.add_after(conv, "Reshape", sizes)
    last = draft.add_after(products, "Transpose", perm=[1, 0, 3, 2])
    parts = [
        draft.add_before(
            last,
            "Slice",
            products.outputs[0],
            ints(i * run, i * width),
            ints((i + 1 - runs) * run or TO_THE_END, (i + 1) * width),
            ints(2, 3),
        )
        for i in range(runs)
    ]
    last.inputs[0] = reduce(partial(draft.add_before, last, "Add"), parts)
    last = draft.add_after(last, "Reshape", ints(0, filters, -1))
    if bias and bias[0].name:
        column = add("Reshape", bias[0], ints(filters, 1))
        draft.add_after(last, "Add", column)


def _by_run(weight: Array, groups: int, runs: int, run: int) -> Array:
    """Return each group's matrix, whose rows are a run's taps and channels."""
    _, channels, taps = weight.shape
    padded = np.pad(weight, [(0, 0), (0, 0), (0, runs * run - taps)])
    cut = padded.reshape(groups, -1, channels, runs, run)
    return cut.transpose(0, 4, 2, 3, 1).reshape(groups, run * channels, -1)
