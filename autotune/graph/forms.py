"""The arithmetic that each precision name stands for.

A split operand is written as `hi + lo`, where `hi` is its value rounded to fp16. TF32 and fp16
kernels read `hi` exactly, and the products with `lo` restore what they would have dropped.
Saved policies rely on these definitions: add new names, and never change one.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from autotune.graph.roles import Layer, Layers
from autotune.graph.weights import BF16, FP16, FP32, FP64
from autotune.policy import Precision

Part = Literal["whole", "hi", "lo"]
Terms = tuple[tuple[Part, Part], ...]


@dataclass(frozen=True)
class Kernel:
    """One product of operands in `data_type`; several terms are joined along the summed axis.

    `widened` casts the operands up to fp32 just before the product, which TensorRT reads as a
    request for an fp16 kernel that accumulates in fp32. A weight is then stored in fp16 too, and
    its Cast must not be folded away.
    """

    data_type: int
    terms: Terms
    widened: bool = False

    @property
    def result(self) -> int:
        return FP32 if self.widened else self.data_type


@dataclass(frozen=True)
class Form:
    """The sum of `kernels`, in the type `result`. The first kernel adds the bias."""

    result: int
    kernels: tuple[Kernel, ...] = ()

    def splits(self, operand: int) -> bool:
        return operand < 2 and any(t[operand] == "lo" for k in self.kernels for t in k.terms)

    def reads_fp32(self, operand: int) -> bool:
        if not self.kernels or operand > 1:
            return (self.kernels[0].result if self.kernels else self.result) == FP32
        return self.splits(operand) or any(k.data_type == FP32 for k in self.kernels)

    def needs_fp16_range(self, operand: int) -> bool:
        """Whether the operand is cast to fp16 on its way in, and so may overflow."""
        if not self.kernels:
            return self.result == FP16
        return any(
            t[operand] != "whole" or k.data_type == FP16 for k in self.kernels for t in k.terms
        )

    @property
    def plain(self) -> Precision:
        """What a layer that is not a product gets instead."""
        plain: dict[int, Precision] = {FP16: "fp16", BF16: "bf16", FP32: "fp32"}
        return plain[self.result]


_MAIN: Terms = (("hi", "hi"),)
_CORRECTIONS: Terms = (("lo", "hi"), ("hi", "lo"))

FORMS: dict[Precision, Form] = {
    "fp16": Form(FP16),
    "bf16": Form(BF16),
    "fp32": Form(FP32),
    "fp16_acc32": Form(FP16, (Kernel(FP16, _MAIN, widened=True),)),
    "compensated": Form(FP32, tuple(Kernel(FP32, (term,)) for term in _MAIN + _CORRECTIONS)),
    "compensated_concat": Form(FP32, (Kernel(FP32, _CORRECTIONS + _MAIN),)),
    "compensated_weights": Form(FP32, (Kernel(FP32, (("whole", "lo"), ("whole", "hi"))),)),
    "compensated_input": Form(FP32, (Kernel(FP32, (("lo", "whole"), ("hi", "whole"))),)),
    "compensated_fp16": Form(FP32, (Kernel(FP32, _MAIN), Kernel(FP16, _CORRECTIONS))),
    "compensated_acc32": Form(FP32, (Kernel(FP16, _CORRECTIONS + _MAIN, widened=True),)),
}


def form_for(layers: Layers, layer: Layer, asked: Precision) -> Precision:
    """The precision that `layer` really gets when the policy asks for `asked`."""
    assert layer.slots is not None
    form = FORMS[asked]
    if form.kernels and not (
        layer.is_product
        and layer.node.op_type in ("MatMul", "Gemm", "Conv")
        and layer.slots.original != FP64
    ):
        asked = form.plain
    castable = form.result != BF16 or layers.model.opsets[""] >= 13
    return asked if form.result in layer.slots.allowed and castable else "fp32"
