"""Which passes apply to which operators, and the loop that runs them.

A pass takes a `Site`. It returns None to leave the node alone, `site.edited()` after changing it
in place, or the new tensors that replace its outputs. What it writes is lowered in turn.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_graphsurgeon as gs

from autotune.graph.model import Model
from autotune.graph.passes import (
    attributes,
    booleans,
    convolution,
    function_bodies,
    gelu,
    is_inf,
    normalization,
    pad,
    reductions,
    reshape,
    resize,
    shape,
    split,
    support,
    trilu,
)
from autotune.graph.passes.bridge import NEWEST_OPSET, Draft, Outputs, Site

PASSES: tuple[tuple[tuple[str, ...], Callable[[Site], Outputs]], ...] = (
    (("LayerNormalization",), normalization.decompose_layer_norm),
    (("RMSNormalization",), normalization.decompose_rms_norm),
    (("GroupNormalization",), normalization.decompose_group_norm),
    (("Gelu",), gelu.decompose),
    (("IsInf",), is_inf.decompose),
    (("Trilu",), trilu.decompose),
    (reductions.OPERATORS, reductions.move_axes),
    (booleans.OPERATORS, booleans.compute_in_int32),
    (("Conv", "ConvTranspose"), convolution.state_kernel_shape),
    (("Shape",), shape.slice_shape),
    (("Split",), split.state_sizes),
    (("Reshape",), reshape.drop_allowzero),
    (("Pad",), pad.expand_axes),
    (("Resize",), resize.expand_axes),
)
GENERAL_PASSES = (function_bodies.expand, attributes.downgrade)


def lower(model: Model, parser: tuple[int, int]) -> Model:
    """An equivalent model, of opset 17 at most, for the parser of TensorRT `(major, minor)`.

    Returns `model` itself if it needs no change. Raises BackendError if there is no equivalent.
    """
    draft = Draft(model, parser)
    changed = _lower_graph(draft, draft.graph)
    opset = min(draft.opset, NEWEST_OPSET)
    return draft.model(opset) if changed or opset < draft.opset else model


def _lower_graph(draft: Draft, graph: gs.Graph) -> bool:
    pending, done, changed = list(reversed(graph.nodes)), [], False
    while pending:
        site = Site(draft, node := pending.pop())
        if (results := _apply_first(site)) is not None:
            pending += reversed(site.replace(results))
            changed = True
            continue
        for value in node.attrs.values():
            if isinstance(value, gs.Graph):
                changed |= _lower_graph(draft, value)
        done.append(node)
    graph.nodes = done
    return changed


def _apply_first(site: Site) -> Outputs:
    if support.is_plugin(site):
        return None
    specific = [each for operators, each in PASSES if site.node.op in operators]
    for each in (*specific, *GENERAL_PASSES):
        if (results := each(site)) is not None:
            return results
    support.check(site)
    return None
