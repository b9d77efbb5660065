"""The rewrite that writes a convolution in a wide format as a MatMul over its windows."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from autotune.ir.model import Model, int_attribute
from autotune.rewrites.base import Rewrite, Stage
from autotune.rewrites.channels_last import ChannelsLast
from autotune.rewrites.draft import TO_THE_END, Draft, Node, Tensor
from autotune.spec.formats import FORMATS, FP32, Format

_ALIGNMENT = 8  # of the summed axis, which tensor cores need


class MultiplyWindows(Rewrite):
    """Put the values that each position reads side by side (im2col), and multiply by the weights.

    That copies the input once for each tap, so convolutions in a plain narrow format stay as they
    are. The MatMul keeps the convolution's name and precision, and its bias is added in fp32.
    """

    name = "multiply_windows"
    description = (
        "Each convolution that sums in fp32 became a MatMul over windows, because the runtime's "
        "own kernels for those gave wrong or unstable results."
    )
    stage = Stage.WORKAROUND
    runtimes = ("tensorrt",)

    def apply(self, draft: Draft, settings: Any) -> bool:
        wide = {
            name
            for name, precision in draft.precisions.items()
            if self.replaces(FORMATS[precision])
            and self.can_multiply(draft.source, draft.layers.by_name[name].node)
        }
        layout = ChannelsLast(draft)
        for node in list(draft.graph.nodes):
            if node.name in wide:
                _multiply(draft, node, layout)
            else:
                layout.carry_through(node)
        layout.finish()
        return bool(wide)

    @staticmethod
    def replaces(form: Format) -> bool:
        """Return whether it replaces the convolutions in this format."""
        return form.result == FP32 or bool(form.products)

    @staticmethod
    def can_multiply(model: Model, node: NodeProto) -> bool:
        """Return whether `node` is an ungrouped convolution by a constant, with explicit pads."""
        if node.op_type != "Conv" or node.domain or model.opsets[""] < 11:
            return False
        weight = model.weights.get(node.input[1])
        modes = {helper.get_attribute_value(a) for a in node.attribute if a.name == "auto_pad"}
        is_plain = int_attribute(node, "group", 1) == 1 and modes <= {b"NOTSET", b"VALID"}
        return is_plain and weight is not None and weight.data_type == FP32


MULTIPLY_WINDOWS = MultiplyWindows()


def _multiply(draft: Draft, conv: Node, layout: ChannelsLast) -> None:
    weight, bias = draft.weights[conv.inputs[1].name], conv.inputs[2:]
    filters, channels, *kernel = weight.shape
    length = channels * math.prod(kernel)
    spare, rank = -length % _ALIGNMENT, len(weight.shape)
    x = _windows(draft, conv, layout.enter(conv, conv.inputs[0], rank), kernel)
    if spare:
        x = draft.add_before(conv, "Pad", x, draft.integers(conv, *[0] * (2 * rank - 1), spare))
    matrix = draft.derived(
        f"{conv.name}/weight",
        (length + spare, filters),
        lambda: np.pad(
            np.moveaxis(weight.array(), (0, 1), (-1, -2)).reshape(length, filters),
            [(0, spare), (0, 0)],
        ),
    )
    conv.op, conv.attrs, conv.inputs = "MatMul", {}, [x, matrix]
    last = conv
    if bias and bias[0].name:
        last = draft.add_after(conv, "Add", *bias)
        draft.precisions[last.name] = "fp32"
    layout.leave(last, rank)


def _windows(draft: Draft, conv: Node, x: Tensor, kernel: list[int]) -> Tensor:
    """Return `x`, whose channels are last, with each position's taps and channels on that axis.

    Taking one axis at a time needs as many Slices as the kernel's sizes add up to.
    """
    add, ints = partial(draft.add_before, conv), partial(draft.integers, conv)
    axes = len(kernel)
    strides, gaps = (conv.attrs.get(name, [1] * axes) for name in ("strides", "dilations"))
    if any(pads := conv.attrs.get("pads", ())):
        x = add("Pad", x, ints(0, *pads[:axes], 0, 0, *pads[axes:], 0))
    for axis in reversed(range(axes)):
        taps, stride, gap = kernel[axis], strides[axis], gaps[axis]
        if taps > 1 or stride > 1:
            ends = [(tap * gap, (tap + 1 - taps) * gap or TO_THE_END) for tap in range(taps)]
            shifted = [
                add("Slice", x, ints(start), ints(end), ints(axis + 1), ints(stride))
                for start, end in ends
            ]
            x = add("Concat", *shifted, axis=axes + 1) if taps > 1 else shifted[0]
    return x
