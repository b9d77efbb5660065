"""Read the input files that export.py writes. Needs only NumPy.

    python benchmarks/inputs.py STORED.npz DECODED.npz

writes a file that `autotune --data` takes.
"""

import sys
from pathlib import Path

import numpy as np

FILES = ("samples.npz", "fresh.npz", "blind.npz")
EXPECTED = "expected.npz"

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)


def decode(stored: np.ndarray) -> np.ndarray:
    """Widen a stored array to what the model takes. uint8 means channels-first RGB images."""
    if stored.dtype == np.uint8:
        return (stored.astype(np.float32) / 255 - IMAGENET_MEAN) / IMAGENET_STD
    if stored.dtype == np.float16:
        return stored.astype(np.float32)
    return stored


def batches(path: str | Path) -> list[dict[str, np.ndarray]]:
    """Return the model-ready batches of one of FILES, each keyed by input name."""
    with np.load(path) as archive:
        stacks = {name: archive[name] for name in archive.files}
    return [
        {name: decode(array) for name, array in zip(stacks, arrays, strict=True)}
        for arrays in zip(*stacks.values(), strict=True)
    ]


if __name__ == "__main__":
    with np.load(sys.argv[1]) as stored:
        np.savez(sys.argv[2], **{name: decode(stored[name]) for name in stored.files})
