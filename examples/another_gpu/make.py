"""Write model.onnx, an untrained two-layer regressor, and samples.npz."""

import numpy as np
import onnx
from onnx import numpy_helper

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
regressor (float[32, 128] readings) => (float[32, 4] estimate) {
    [hidden] wide = MatMul(readings, first)
    [tanh] squashed = Tanh(wide)
    [head] estimate = MatMul(squashed, second)
}
"""

rng = np.random.default_rng(0)
regressor = onnx.parser.parse_model(GRAPH)
for name, shape in {"first": (128, 256), "second": (256, 4)}.items():
    weight = rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
    regressor.graph.initializer.append(numpy_helper.from_array(weight, name))
onnx.save(regressor, "model.onnx")
np.savez("samples.npz", readings=rng.standard_normal((8, 32, 128), np.float32))
