"""The scripts that judge the bound on unseen inputs count what they say."""

import bound
import numpy as np
import onnx
from inputs import FILES
from nets import net, normal

from autotune.measure.tail import default_risk

RNG = np.random.default_rng(0)


def test_a_batch_that_overflows_counts_with_all_its_rows(tmp_path):
    text = "g (float[4,8] x) => (float[4,8] y) { big = MatMul(x, w) y = MatMul(big, w) }"
    onnx.save(net(text, w=normal(RNG, 8, 8) * 1e4), tmp_path / "model.onnx")
    for name in FILES:
        np.savez(tmp_path / name, x=normal(RNG, 2, 4, 8))
    errors = bound.ladder(tmp_path, "simulate")
    assert errors.shape == (bound.RUNGS, len(FILES) * 2 * 4)
    assert np.isinf(errors[0]).all() and np.isfinite(errors[-1]).all()


def test_resampling_aims_at_the_risk_for_its_number_of_rows():
    rng = np.random.default_rng(0)
    errors = np.outer([*0.7 ** np.arange(12), 0], rng.random(4000) ** -0.3)
    shares = [bound.resampled(errors, rng, 96, 32, None)[0] for _ in range(150)]
    assert np.mean(shares) < default_risk(96)
