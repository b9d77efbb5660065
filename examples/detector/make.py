"""Write model.onnx, an untrained detection head, and samples.npz."""

import numpy as np
import onnx
from onnx import numpy_helper

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
head (float[1, 32, 20, 20] features) => (float[1, 7, 20, 20] output0) {
    [stem] mixed = Conv<pads = [1, 1, 1, 1]>(features, stem_weight)
    [relu] hidden = Relu(mixed)
    [box_conv] offsets = Conv(hidden, box_weight)
    [add_grid] cells = Add(offsets, grid)
    [to_pixels] boxes = Mul(cells, stride)
    [class_conv] logits = Conv(hidden, class_weight)
    [sigmoid] scores = Sigmoid(logits)
    [concat] output0 = Concat<axis = 1>(boxes, scores)
}
"""

rng = np.random.default_rng(0)
constants = {
    "stem_weight": rng.normal(0, 1 / 17, (64, 32, 3, 3)),
    "box_weight": rng.normal(0, 1 / 8, (4, 64, 1, 1)),
    "class_weight": rng.normal(0, 1 / 8, (3, 64, 1, 1)),
    "grid": np.tile(np.indices((20, 20))[::-1] + 0.5, (1, 2, 1, 1)),
    "stride": np.array(32),
}
head = onnx.parser.parse_model(GRAPH)
for name, value in constants.items():
    head.graph.initializer.append(numpy_helper.from_array(value.astype(np.float32), name))
onnx.save(head, "model.onnx")
np.savez("samples.npz", features=rng.standard_normal((8, 1, 32, 20, 20), np.float32))
