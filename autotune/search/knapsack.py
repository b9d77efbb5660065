"""The fastest choices whose predicted variances fit the budget.

A price on variance turns the knapsack into one choice for each group, coupled only by the Casts
between neighbours. Min-sum message passing solves that for many prices at once, in linear time.
"""

from __future__ import annotations

from functools import reduce

import numpy as np

from autotune.search.cost import READS, WRITES, Costs
from autotune.search.space import CHOICES
from autotune.tensors import Array

_PRICES = 14
_SWEEPS = 8
_FORBIDDEN = 1e30
_NEAR = (0.4, 2.0)  # shares of the allowed variance between which solutions are of interest


def solve(costs: Costs, times: Array, casts: Array, errors: Array, allowed: Array) -> Array:
    """Rows of choices, from fast to accurate, most of them near the budget."""
    groups = np.arange(len(times))
    scale = np.where(allowed, times, np.inf).min(axis=1).sum()
    prices = scale * np.logspace(-7, 5, _PRICES)
    found = []
    for _ in range(3):
        choices = _cheapest(costs, times, casts, errors, allowed, prices)
        found.append(choices)
        spent = errors[groups, choices].sum(axis=1)
        low = max(np.flatnonzero(spent > _NEAR[1]), default=0)
        high = min(np.flatnonzero(spent < _NEAR[0]), default=_PRICES - 1)
        prices = np.geomspace(prices[low], prices[high], _PRICES + 2)[1:-1]
    return np.unique(np.vstack(found), axis=0)


def _cheapest(
    costs: Costs, times: Array, casts: Array, errors: Array, allowed: Array, prices: Array
) -> Array:
    own = times[:, None] + prices[:, None] * np.minimum(errors, 1e12)[:, None]
    own = np.where(allowed[:, None], own, _FORBIDDEN)
    outside = np.where(np.array(CHOICES) == "fp32", 0, _FORBIDDEN)
    own = np.concatenate([own, np.broadcast_to(outside, (1, *own.shape[1:]))])
    own -= own.min(axis=2, keepdims=True)
    forward = np.zeros((len(casts), len(prices), 3))
    backward = forward.copy()
    belief = own
    for _ in range(_SWEEPS):
        writing = _by_type(belief, WRITES)[costs.sources] - backward
        reading = _by_type(belief, READS)[costs.targets] - forward
        for message, sent in (
            (forward, _least([writing[..., t, None] + casts[:, None, t] for t in range(3)])),
            (backward, _least([reading[..., t, None] + casts[:, None, :, t] for t in range(3)])),
        ):
            message += 0.6 * (sent - _least([sent[..., t, None] for t in range(3)]) - message)
        arriving, leaving = np.zeros((2, len(own), len(prices), 3))
        np.add.at(arriving, costs.targets, forward)
        np.add.at(leaving, costs.sources, backward)
        belief = own + arriving[..., READS] + leaving[..., WRITES]
    return np.asarray(belief[:-1].argmin(axis=2).T)


def _by_type(belief: Array, types: Array) -> Array:
    by_type = ([belief[..., c] for c in np.flatnonzero(types == each)] for each in range(3))
    return np.stack([_least(choices) for choices in by_type], axis=2)


def _least(arrays: list[Array]) -> Array:
    """Many times faster than `min` over a short axis."""
    return reduce(np.minimum, arrays)
