"""Choosing the few rows of a batch on which layers are probed.

In a transformer a few rows can hold most of the error, and owe it to other layers than the rest
do. So rows are drawn in proportion to their error, and weighted to stand for all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.tensors import Array


@dataclass(frozen=True)
class Row:
    sample: int
    index: int
    weight: float = 1.0
    """A factor on its squared error, so that the mean over the chosen rows is that over all."""


def _first_rows(count: int) -> list[Row]:
    return [Row(0, index) for index in range(count)]


def draw_rows(samples: Sequence[int], errors: Sequence[Array | None], count: int) -> list[Row]:
    """`errors` holds, for each of `samples`, the squared error by output and row."""
    known = [each for each in errors if each is not None]
    if not known or len(known) < len(samples):
        return _first_rows(count)
    table = np.hstack(known)
    totals = table.sum(axis=1, keepdims=True)
    if not np.isfinite(totals).all() or not totals.any():
        return _first_rows(count)
    odds = (table / np.where(totals > 0, totals, 1)).sum(axis=0)
    odds /= odds.sum()
    order = np.argsort(odds, kind="stable")
    drawn = order[np.searchsorted(odds[order].cumsum(), (np.arange(count) + 0.5) / count)]
    picks, repeats = np.unique(drawn, return_counts=True)
    weights = repeats / count * len(picks) / (odds[picks] * len(odds))
    batch = known[0].shape[1]
    return [
        Row(samples[pick // batch], pick % batch, weight)
        for pick, weight in zip(picks.tolist(), weights.tolist(), strict=True)
    ]
