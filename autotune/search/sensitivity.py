"""What the probes found, as data that a study can keep."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np
from pydantic import BaseModel

from autotune.tensors import Array

Source = Literal["input", "weights", "output"]
"""The roundings of a product's two operands, and of everything else in a group."""

SOURCES: tuple[Source, ...] = ("input", "weights", "output")


class GroupProbe(BaseModel):
    layers: list[str]
    variance: dict[Source, list[float | None]] = {}
    """What rounding to 11 bits adds to each check's mean squared error. Null is not finite."""
    out_of_range: dict[Source, Literal["overflow", "underflow"]] = {}


class Sensitivity(BaseModel):
    groups: list[GroupProbe]
    probed: bool
    elements: dict[str, int]
    """The size of each tensor at the shapes that are timed."""
    depths: dict[str, int]
    """The length of each product's sums."""
    floor: list[float]
    """Each check's mean squared error from fp32's own rounding."""
    noise_floor: dict[str, float]
    """The same in the user's metric."""

    def variances(self) -> Array:
        """By group, source and check."""
        table = np.zeros((len(self.groups), len(SOURCES), len(self.floor)))
        for g, probe in enumerate(self.groups):
            for source, values in probe.variance.items():
                table[g, SOURCES.index(source)] = [math.inf if v is None else v for v in values]
        return table

    def shares(self) -> Array:
        """Each group's share of fp16's error variance, in the check where that share is largest.

        Groups that give a NaN or leave fp16's range share all of it.
        """
        total = self.variances().sum(axis=1)
        fatal = np.isinf(total).any(axis=1)
        fatal |= np.array(["overflow" in g.out_of_range.values() for g in self.groups], bool)
        total[fatal] = 0
        shares = (total / np.maximum(total.sum(axis=0), 1e-300)).max(axis=1, initial=0)
        return np.where(fatal, 1.0, shares)
