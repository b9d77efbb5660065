"""Write model.onnx, which turns an RGB image to grey, and samples.npz."""

import numpy as np
import onnx
from onnx import numpy_helper

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
luma (float[1, 3, 16, 16] image) => (float[1, 1, 16, 16] grey) {
    [mix] grey = Conv(image, weight)
}
"""

luma = onnx.parser.parse_model(GRAPH)
weight = np.array([0.299, 0.587, 0.114], np.float32).reshape(1, 3, 1, 1)
luma.graph.initializer.append(numpy_helper.from_array(weight, "weight"))
onnx.save(luma, "model.onnx")
np.savez("samples.npz", image=np.random.default_rng(0).random((3, 1, 3, 16, 16), np.float32))
