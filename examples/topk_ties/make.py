"""Write model.onnx, a search over near-duplicates, with samples.npz and wrong.npz."""

import numpy as np
import onnx
from onnx import numpy_helper

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
search (float[8, 32] queries) => (float[8, 4] scores, int64[8, 4] indices)
<int64[1] k = {4}> {
    [score] similarity = MatMul(queries, catalogue)
    [pick] scores, indices = TopK(similarity, k)
}
"""

rng = np.random.default_rng(0)
items = rng.normal(0, 32**-0.5, (32, 50))
twins = items + rng.normal(0, 1e-5, items.shape)
catalogue = np.concatenate([items, twins], axis=1).astype(np.float32)
search = onnx.parser.parse_model(GRAPH)
search.graph.initializer.append(numpy_helper.from_array(catalogue, "catalogue"))
onnx.save(search, "model.onnx")

queries = rng.standard_normal((8, 32), np.float32)
np.savez("samples.npz", queries=queries)

# The outputs of a faulty engine: the right scores, but one index points at the worst match.
similarity = queries @ catalogue
indices = np.argsort(-similarity)[:, :4]
scores = np.take_along_axis(similarity, indices, axis=1)
indices[0, 0] = similarity[0].argmin()
np.savez("wrong.npz", scores=scores, indices=indices)
