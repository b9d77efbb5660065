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


@dataclass(frozen=True)
class Kernel:
    """One product in `data_type`. Several terms are concatenated along the summed axis."""

    data_type: int
    terms: tuple[tuple[Part, Part], ...]


@dataclass(frozen=True)
class Form:
    """The sum of `kernels`, in the type `result`. The first kernel adds the bias."""

    result: int
    kernels: tuple[Kernel, ...] = ()

    def splits(self, operand: int) -> bool:
        return operand < 2 and any(t[operand] == "lo" for k in self.kernels for t in k.terms)

    def reads_fp32(self, operand: int) -> bool:
        return self.result == FP32 or self.splits(operand)

    @property
    def plain(self) -> Precision:
        """What a layer that is not a product gets instead."""
        plain: dict[int, Precision] = {FP16: "fp16", BF16: "bf16", FP32: "fp32"}
        return plain[self.result]


def _each(data_type: int, *terms: tuple[Part, Part]) -> tuple[Kernel, ...]:
    return tuple(Kernel(data_type, (term,)) for term in terms)


FORMS: dict[Precision, Form] = {
    "fp16": Form(FP16),
    "bf16": Form(BF16),
    "fp32": Form(FP32),
    "fp16_acc32": Form(FP16, _each(FP32, ("hi", "hi"))),
    "fp16_split_weights": Form(FP16, _each(FP16, ("whole", "hi"), ("whole", "lo"))),
    "compensated": Form(FP32, _each(FP32, ("hi", "hi"), ("lo", "hi"), ("hi", "lo"))),
    "compensated_concat": Form(FP32, (Kernel(FP32, (("lo", "hi"), ("hi", "lo"), ("hi", "hi"))),)),
    "compensated_fp16": Form(
        FP32, _each(FP32, ("hi", "hi")) + _each(FP16, ("lo", "hi"), ("hi", "lo"))
    ),
    "compensated_weights": Form(FP32, _each(FP32, ("whole", "hi"), ("whole", "lo"))),
    "compensated_input": Form(FP32, _each(FP32, ("hi", "whole"), ("lo", "whole"))),
    "x_fp16_split_concat": Form(FP16, (Kernel(FP16, (("whole", "lo"), ("whole", "hi"))),)),
    "x_fp16_concat": Form(FP32, (*_each(FP32, ("hi", "hi")), Kernel(FP16, (("lo", "hi"), ("hi", "lo"))))),
    "x_weights_fp16": Form(FP32, _each(FP32, ("whole", "hi")) + _each(FP16, ("whole", "lo"))),
    "x_weights_concat": Form(FP32, (Kernel(FP32, (("whole", "lo"), ("whole", "hi"))),)),
    "x_all_fp16": Form(FP32, _each(FP16, ("hi", "hi"), ("lo", "hi"), ("hi", "lo"))),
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
