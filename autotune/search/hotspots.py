"""Reading layer profiles for a kernel that is slow in one precision, as no cost model foresees."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from autotune.search.records import Record
from autotune.search.space import Point, Space
from autotune.tensors import Array

_WORTHWHILE = 0.015  # of the engine's time, for one group


def without_hotspots(
    space: Space, trials: Sequence[tuple[Point, Record]], best: Point, acceptable: Array
) -> Point:
    """`best`, with each group that ran much faster under an `acceptable` choice moved to it."""
    record = next(record for point, record in trials if point == best)
    own, least = _by_group(space, record), _WORTHWHILE * sum(ms for _, ms in record.kernels)
    seen: defaultdict[int, defaultdict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for point, other in trials:
        for group, ms in _by_group(space, other).items():
            seen[group][point.choices[group]].append(ms)
    choices = list(best.choices)
    for group, ms in own.items():
        times = {c: statistics.median(each) for c, each in seen[group].items()}
        now = min(ms, times[choices[group]])
        faster = [c for c, time in times.items() if acceptable[group, c] and time < now - least]
        choices[group] = min(faster, key=times.__getitem__, default=choices[group])
    return replace(best, choices=tuple(choices))


def _by_group(space: Space, record: Record) -> dict[int, float]:
    """The time of the kernels that each group is in. The time model reads those of products."""
    times: defaultdict[int, float] = defaultdict(float)
    for layers, ms in record.kernels:
        groups = sorted({space.group_of[name] for name in layers if name in space.group_of})
        for group in () if space.is_product[groups].any() else groups:
            times[group] += ms
    return times
