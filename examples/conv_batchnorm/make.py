"""Write model.onnx, a Conv with a BatchNormalization, and samples.npz."""

import numpy as np
import onnx
from onnx import numpy_helper

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
block (float[1, 3, 32, 32] image) => (float[1, 16, 30, 30] features) {
    [conv] convolved = Conv(image, weight, bias)
    [norm] normalised = BatchNormalization(convolved, scale, shift, mean, variance)
    [relu] features = Relu(normalised)
}
"""

rng = np.random.default_rng(0)
weight, bias = rng.normal(0, 0.05, (16, 3, 3, 3)), rng.uniform(1, 3, 16)
weights = {
    "weight": weight,
    "bias": bias,
    "scale": rng.uniform(0.5, 1.5, 16),
    "shift": rng.normal(0, 0.1, 16),
    "mean": bias + weight.sum(axis=(1, 2, 3)) / 2,
    "variance": np.square(weight).sum(axis=(1, 2, 3)) / 12,
}
model = onnx.parser.parse_model(GRAPH)
model.graph.initializer.extend(
    numpy_helper.from_array(w.astype("f"), n) for n, w in weights.items()
)
onnx.save(model, "model.onnx")
np.savez("samples.npz", image=rng.random((4, 1, 3, 32, 32), np.float32))
