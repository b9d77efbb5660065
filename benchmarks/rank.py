"""The task function for the crops of crops.py."""

import numpy as np


def score(outputs: dict[str, np.ndarray], labels: np.ndarray) -> float:
    """The label's mean reciprocal rank."""
    logits = outputs["logits"]
    above = logits > logits[np.arange(len(labels)), labels, None]
    return float(np.mean(1 / (1 + above.sum(axis=1))))
