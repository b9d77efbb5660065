"""Acting on a layer profile. The profiles are made up."""

import nets
import numpy as np
import pytest
from autotune.search.hotspots import without_hotspots
from autotune.search.records import Record

from autotune.graph.layers import Layers
from autotune.graph.load import load_model
from autotune.policy import Options
from autotune.precision.constraints import Constraints
from autotune.search.space import Space, first_groups


@pytest.mark.parametrize(
    ("slow_ms", "acceptable", "raised"),
    [(0.3, True, {"add0": "fp32"}), (0.3, False, {}), (0.02, True, {})],
)
def test_only_a_layer_that_is_much_slower_in_fp16_is_raised(slow_ms, acceptable, raised):
    layers = Layers(load_model(nets.mlp([8] * 4)))
    groups = first_groups(layers, Constraints({}))
    space = Space(layers, groups, Constraints({}), "tensorrt", Options(), [])

    def trial(precision, *kernels):
        point = space.whole(precision, precision)
        return point, Record(label=precision, policy=space.policy(point), kernels=list(kernels))

    trials = [
        trial("fp16", (["add0"], slow_ms), (["matmul1", "add1"], 1.0)),
        trial("fp32", (["add0"], 0.01), (["matmul1"], 2.0), (["add1"], 0.01)),
    ]
    mask = np.full_like(space.allowed, acceptable)
    policy = space.policy(without_hotspots(space, trials, trials[0][0], mask))
    assert (policy.default, policy.operators, policy.layers) == ("fp16", {}, raised)
