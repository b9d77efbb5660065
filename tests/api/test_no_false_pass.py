"""On drawn models, budgets and data, what is said to be met is met by ONNX's own evaluator."""

import nets
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import autotune

METRICS = {
    "abs": lambda y, r: abs(y - r).max(),
    "rel": lambda y, r: abs(y - r).max() / abs(r).max(),
    "rmse": lambda y, r: np.sqrt(((y - r) ** 2).mean()),
    "cosine": lambda y, r: 1 - ((y * r).sum(1) / np.sqrt((y * y).sum(1) * (r * r).sum(1))).min(),
    "top1": lambda y, r: (y.argmax(1) != r.argmax(1)).sum(),
}


def errors(metric, parts, model, original, data):
    runs = [ReferenceEvaluator(each).run for each in (model, original)]
    pairs = [[run(None, {"x": x})[0].astype(np.float64) for run in runs] for x in data]
    table = np.array([[METRICS[metric](y[:, p], r[:, p]) for p in parts] for y, r in pairs])
    return table.sum(0) / sum(map(len, data)) if metric == "top1" else table.max(0)


@pytest.mark.parametrize("seed", range(len(METRICS)))
def test_a_written_model_is_within_its_budget(seed, tmp_path):
    """Each limit is near fp16's own error, on one side of it or the other."""
    rng, metric = np.random.default_rng(seed), list(METRICS)[seed % len(METRICS)]
    width, cut = int(rng.integers(8, 24)), int(rng.choice([0, 2, 3, 4]))
    spread = 1e-3 if metric == "top1" else 1.0  # scores so close that fp16 swaps some
    model = nets.net(
        f"g (float[n, 8] x) => (float[n, 6] y) {{ a = MatMul(x, w) "
        f"b = {rng.choice(['Relu', 'Tanh', 'Abs'])}(a) y = MatMul(b, v) }}",
        w=nets.normal(rng, 8, width),
        v=nets.normal(rng, width, 1) + spread * nets.normal(rng, width, 6),
    )
    scale = np.float32(10 ** rng.uniform(-1, 1))
    data = [scale * nets.normal(rng, rng.integers(2, 9), 8) for _ in range(rng.integers(3, 9))]
    shapes = {"min_shapes": "1x8", "max_shapes": "64x8"} if rng.random() < 0.5 else {}
    parts = {f"y[:,:{cut}]": np.s_[:cut], "*": np.s_[cut:]} if cut else {"*": np.s_[:]}

    fp16 = autotune.apply(model, autotune.Policy.uniform("fp16"))
    usual = errors(metric, parts.values(), fp16, model, data)
    limits = usual * rng.choice([0.6, 0.6, 2], len(parts))
    max_err = dict(zip(parts, limits.tolist(), strict=True))
    result = autotune.tune(
        model, max_err, data=data, metric=metric, margin=0, backend="simulate", **shapes
    )
    result.save(tmp_path / "out")
    found = errors(metric, parts.values(), str(tmp_path / "out/model.onnx"), model, data)
    assert (found <= limits * 1.02).all()  # the two runtimes sum in different orders
