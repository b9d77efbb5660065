"""Pad with amounts for every axis, and with a value that the parser reads rightly."""

from __future__ import annotations

from autotune.formats import FP16
from autotune.graph.passes.bridge import Outputs, Site


def expand_axes(site: Site) -> Outputs:
    node = site.node
    if len(node.inputs) < 4:
        return None
    if given := site.input(3):
        rank = site.rank(node.inputs[0])
        axes = (site.values(given) % rank).tolist()
        places = [*axes, *(axis + rank for axis in axes)]
        node.inputs[1] = site.spread(
            node.inputs[1], places, site.constant([0] * 2 * rank), 2 * rank
        )
    node.inputs = node.inputs[: 3 if site.input(2) else 2]
    return site.edited()


def hide_fp16_value(site: Site) -> Outputs:
    """The parser takes a constant value for fp32, so it gets a computed one, or none for zero."""
    value = site.input(2)
    if not value or value.name not in site.draft.weights or not site.has_type(2, FP16):
        return None
    hidden = [site.op("Identity", value)] if site.values(value).any() else []
    site.node.inputs = [*site.node.inputs[:2], *hidden]
    return site.edited()
