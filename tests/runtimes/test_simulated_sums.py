"""The estimate of what summing in fp16 loses."""

import nets
import numpy as np
import pytest

import autotune
from autotune import Policy

MODEL = nets.mlp((1024, 64), batch=16)
DATA = nets.samples_for(MODEL, 4)


@pytest.mark.slow
def test_it_is_as_large_as_that_of_rounding_every_sixteen_terms_and_fp16_acc32_removes_it():
    def error(precision, backend):
        given = {"data": DATA[:1], "max_err": 1, "metric": "rmse", "backend": backend}
        result = autotune.build(MODEL, Policy.uniform(precision), **given)
        assert any("summing in fp16" in w for w in result.warnings) == (backend != "simulate")
        return result.errors["y"]

    x, total = DATA[0]["x"], np.float16(0)
    w = np.frombuffer(MODEL.graph.initializer[0].raw_data, "f4").reshape(1024, 64)
    narrow_x, narrow_w = (each.astype("f2").astype("f4") for each in (x, w))
    for start in range(0, 1024, 16):
        total = (total + narrow_x[:, start : start + 16] @ narrow_w[start : start + 16]).astype(
            "f2"
        )
    assert error("fp16", "simulate-tensorrt") == pytest.approx(np.std(total - x @ w), rel=0.2)
    assert error("fp16_acc32", "simulate-tensorrt") == pytest.approx(error("fp16", "simulate"), 0.1)


def test_the_search_then_chooses_fp16_acc32():
    result = autotune.tune(MODEL, 7e-4, data=DATA, metric="rmse", backend="simulate-tensorrt")
    assert result.to_dict()["layers"][0]["precision"] == "fp16_acc32" and not result.measured
