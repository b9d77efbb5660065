"""The error that few other items would exceed, from the largest errors of those that were seen.

They are taken to follow a Pareto tail. An engine's largest errors are mostly chance, so both the
tail's index and its level are shrunk towards those of similar engines.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

DEFAULT_RISK = 0.002
REACH = 5
"""By default the tail is followed to this many times the number of items, and no further."""

_USUAL_INDEX = 0.2  # a prior, worth one observed gap
_LARGEST_INDEX = 0.75  # errors that seem to spread wider level off, as none outgrows the outputs
_LARGEST_LOG = 300
_SIMILAR = 2.0  # the most by which the RMS errors of similar engines differ
_POOLED = 0.75  # the weight of the similar engines


def default_risk(items: int) -> float:
    return max(DEFAULT_RISK, 1 / (REACH * items))


def tail_index(tails: Sequence[Sequence[float]]) -> float:
    """Return Hill's estimate, from the largest errors of several engines on the same items."""
    gaps = [np.log(tail[:-1]) - math.log(tail[-1]) for tail in tails if len(tail) > 1]
    total, count = np.mean([(gap.sum(), gap.size) for gap in gaps] or [(0, 0)], axis=0)
    return float((total + _USUAL_INDEX) / (count + 1))


def shrunk_index(tail: Sequence[float], common: float) -> float:
    """Return the mean of the engine's own index, which is noisy, and the `common` one."""
    return (tail_index([tail]) + common) / 2


def quantile(tail: Sequence[float], items: int, index: float, risk: float) -> float:
    """Return the error that the share `risk` exceeds, given the largest of `items` errors.

    All of them estimate where the tail starts. From there it is the predictive distribution, which
    allows for an `index` that rests on so few errors. Where the largest error alone implies more,
    that counts.
    """
    count, index = len(tail), min(index, _LARGEST_INDEX)
    log_shares = -np.cumsum(1 / np.arange(max(items, count), 0, -1))[::-1][:count]
    start = np.mean(np.log(tail) + index * (log_shares - log_shares[-1]))
    rise = index * count * math.expm1((log_shares[-1] - math.log(risk)) / count)
    alone = math.log(tail[0]) + index * (log_shares[0] - math.log(risk))
    return math.exp(min(max(start + rise, alone), _LARGEST_LOG))


def shrunk_level(own: float, rms: float, others: Mapping[float, float], power: float) -> float:
    """Return an engine's `own` quantile, moved towards what its RMS error implies.

    `others` gives engines' quantiles by their RMS errors, with which they grow to that `power`.
    """
    similar = (other for other in others if rms / _SIMILAR <= other <= rms * _SIMILAR)
    implied = [math.log(others[other]) + power * math.log(rms / other) for other in similar]
    if not implied:
        return own
    return math.exp(_POOLED * float(np.median(implied)) + (1 - _POOLED) * math.log(own))
