"""Write 1,008 crops of photographs for ResNet-50, and labels, to tune to a task function.

    python benchmarks/crops.py models/resnet50
    python benchmarks/inputs.py models/resnet50/crops.npz crops.npz
    autotune models/resnet50/model.onnx --data crops.npz --labels models/resnet50/labels.npy \\
        --task benchmarks/rank.py:score --max-drop 0.005

The crops are model-labelled, by the original model's own first choice.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import sources
from inputs import batches

BATCHES, BATCH_SIZE = 42, 24


def main(folder: Path) -> None:
    crops = sources.photo_tiles(BATCHES * BATCH_SIZE, 224, rows=8)
    np.savez_compressed(folder / "crops.npz", pixel_values=np.stack(np.split(crops, BATCHES)))
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    logits = [session.run(["logits"], batch)[0] for batch in batches(folder / "crops.npz")]
    np.save(folder / "labels.npy", np.concatenate(logits).argmax(axis=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
