"""Bayesian regression for a sum of positive terms, which is what both time and variance are.

Each term has a prior size, and is multiplied by exp() of a few factors that it shares with
similar terms. The logarithm of the sum is observed. The posterior is Laplace's approximation.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.tensors import Array

_STEPS = 12
_DEGREES_OF_FREEDOM = 4  # a fusion that appears or vanishes makes an outlier


@dataclass(frozen=True)
class Observation:
    amounts: Array
    """The prior size of each term."""
    table: Array
    """The indices of each term's factors."""
    value: float
    noise: float
    """The standard deviation of log(value)."""


class Regression:
    """Factor 0 is always zero, and pads the tables."""

    def __init__(self) -> None:
        self._index: dict[Hashable, int] = {None: 0}
        self._priors = [(0.0, 1e-9)]
        self.mean = np.zeros(1)
        self._active = np.zeros(0, np.intp)
        self._root: Array = np.zeros((0, 0))

    def factor(self, key: Hashable, spread: float, mean: float = 0.0) -> int:
        if key not in self._index:
            self._index[key] = len(self._priors)
            self._priors.append((mean, spread))
        return self._index[key]

    def fit(self, observations: Sequence[Observation]) -> None:
        prior, spread = np.array(self._priors).T
        terms = [(o.amounts[o.amounts > 0], o.table[o.amounts > 0]) for o in observations]
        active = np.unique(np.concatenate([[0], *(table.ravel() for _, table in terms)]))
        active = active.astype(np.intp)
        values = np.log([o.value for o in observations])
        noise = np.array([o.noise for o in observations])
        scale, z = spread[active], prior.copy()
        precision = np.eye(len(active))
        for step in range(_STEPS if observations else 0):
            slopes, residuals = np.empty((len(terms), len(active))), np.empty(len(terms))
            for row, (amounts, table) in enumerate(terms):
                sizes = amounts * np.exp(z[table].sum(axis=1))
                shares = np.repeat(sizes / sizes.sum(), table.shape[1])
                slopes[row] = np.bincount(table.ravel(), shares, len(z))[active] * scale
                residuals[row] = values[row] - np.log(sizes.sum())
            weights = 1 / noise**2
            if step >= _STEPS // 2:
                weights *= (_DEGREES_OF_FREEDOM + 1) / (
                    _DEGREES_OF_FREEDOM + (residuals / noise) ** 2
                )
            precision = np.eye(len(active)) + slopes.T @ (slopes * weights[:, None])
            pull = slopes.T @ (residuals * weights) - (z - prior)[active] / scale
            move = np.linalg.solve(precision, pull) * scale
            z[active] += move / max(1.0, np.abs(move).max())
        self.mean, self._active = z, active
        self._root = np.linalg.cholesky(precision)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """The posterior's mean, and then `count` samples of it."""
        prior, spread = np.array(self._priors).T
        centre = np.concatenate([self.mean, prior[len(self.mean) :]])
        unit = rng.standard_normal((len(prior), count))
        unit[self._active] = np.linalg.solve(self._root.T, unit[self._active])
        return np.vstack([centre, centre + (unit * spread[:, None]).T])


def multipliers(draws: Array, table: Array) -> Array:
    """By draw and term."""
    return np.asarray(np.exp(sum(draws[:, table[..., k]] for k in range(table.shape[-1]))))


def tally(rows: Array, amounts: Array, size: int) -> Array:
    """For each candidate, add up `amounts` by the term that `rows` assigns them to."""
    offsets = np.arange(len(rows))[:, None] * size
    sums = np.bincount((rows + offsets).ravel(), amounts.ravel(), len(rows) * size)
    return sums.reshape(len(rows), size)
