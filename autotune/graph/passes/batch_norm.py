"""BatchNormalization with fp16 parameters, which TensorRT 8.5's parser would fold as fp32."""

from __future__ import annotations

from autotune.formats import FP16
from autotune.graph.passes.bridge import Outputs, Site


def hide_fp16_scale(site: Site) -> Outputs:
    """Given a computed scale, the parser writes elementwise layers and folds nothing."""
    inputs = site.node.inputs
    if site.draft.parser >= (8, 6) or not any(site.has_type(i, FP16) for i in range(1, 5)):
        return None
    if any(each.name not in site.draft.weights for each in inputs[1:]):
        return None
    inputs[1] = site.op("Identity", inputs[1])
    return site.edited()
