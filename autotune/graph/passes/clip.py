"""Clip in fp16 as Max and Min, so that the parser does not read its bounds as fp32."""

from __future__ import annotations

from autotune.formats import FP16
from autotune.graph.passes.bridge import Outputs, Site


def decompose(site: Site) -> Outputs:
    y, low, high = site.node.inputs[0], site.input(1), site.input(2)
    if not site.has_type(0, FP16) or not (low or high):
        return None
    y = site.op("Max", y, low) if low else y
    return [site.op("Min", y, high) if high else y]
