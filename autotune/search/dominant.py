"""Raising the few layers that cause most of a policy's error, as the probes predict it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autotune.search.setup import Setup
from autotune.search.space import Point
from autotune.spec.tensors import Array

_DOMINANT = 0.1
"""The share of the variance from which one group counts as dominant."""
_LEFT = 0.25
"""The share of a dominant group's removable variance that its new format may leave."""


def with_dominant_raised(setup: Setup, point: Point, allowed: Array) -> Point:
    """Return `point` with each dominant group in the fastest format that removes most of its error.

    `allowed` is by group and format, so that a format which has failed gives way to the next.
    """
    variances, choices = _variances(setup), np.array(point.choices)
    present = variances[np.arange(len(choices)), choices]
    if not setup.prior.probed or not 0 < present.sum() < np.inf:
        return point
    for group in np.flatnonzero(present >= _DOMINANT * present.sum()):
        options = np.where(allowed[group], variances[group], np.inf)
        least = min(options.min(), present[group])
        enough = options <= least + _LEFT * (present[group] - least)
        if enough.any():
            choices[group] = np.where(enough, setup.costs.groups[True][group], np.inf).argmin()
    return replace(point, choices=tuple(choices.tolist()))


def least_rounding(setup: Setup, points: Sequence[Point]) -> Point:
    """Return the point whose roundings the probes predict to cause the least error."""
    variances = _variances(setup)
    return min(points, key=lambda p: variances[np.arange(len(variances)), list(p.choices)].sum())


def _variances(setup: Setup) -> Array:
    """Return, by group and format, the variance that it adds, relative to the limits."""
    prior = setup.prior
    limits = np.array([check.limit or np.inf for check in setup.problem.checks])
    by_check = prior.variances[True].sum(axis=2) * prior.emphasis[:, None]
    return np.where(prior.in_range, np.nan_to_num(by_check, posinf=0) @ limits**-2.0, np.inf)
