"""Finding the layer that a failed build owes to, by delta debugging.

Each failed trial is compared with the nearest one that built. If they differ in one group, that
group's choice is to blame. Otherwise the point halfway between them is the next to try.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.policy import Options
from autotune.search.setting import Observed
from autotune.search.space import Point, Space, lies_in
from autotune.tensors import Array


@dataclass(frozen=True)
class Failures:
    unbuildable: Array
    """By group and format."""
    next_tests: list[tuple[Observed, Point]]
    """For each failure that is still unexplained, nearest to its cause first."""


def isolate(space: Space, trials: Sequence[Observed], allowed: Array) -> Failures:
    """Trials that use what is not `allowed` are explained already."""
    built = [each.point for each in trials if each.trial.failure is None]
    open_cases = []
    for each in trials:
        alike = [point for point in built if _options(point) == _options(each.point)]
        if each.trial.failure is not None and alike:
            choices = np.array(each.point.choices)
            nearest = min(alike, key=lambda point: np.count_nonzero(choices != point.choices))
            open_cases.append((each, nearest, np.flatnonzero(choices != nearest.choices).tolist()))

    unbuildable, tests = np.zeros_like(allowed), []
    for each, nearest, differing in sorted(open_cases, key=lambda case: len(case[2])):
        if not differing or not lies_in(each.point, allowed & ~unbuildable):
            continue
        named = [g for g in differing if _is_named(space, g, each.trial.failure or "")]
        if len(culprits := named if len(named) == 1 else differing) == 1:
            unbuildable[culprits[0], each.point.choices[culprits[0]]] = True
            unbuildable = _by_operator(space, unbuildable, built)
        else:
            half = set(differing[: len(differing) // 2])
            pairs = enumerate(zip(each.point.choices, nearest.choices, strict=True))
            halfway = tuple(failed if g in half else good for g, (failed, good) in pairs)
            tests.append((each, replace(each.point, choices=halfway)))
    return Failures(unbuildable, tests)


def _options(point: Point) -> tuple[Options, tuple[str, ...]]:
    return point.options.model_copy(update={"tf32": True}), point.barriers


def _is_named(space: Space, group: int, message: str) -> bool:
    """A parser's error names the node that it stopped at."""
    words = set(re.split(r"""[\s"',;()\[\]]+""", message))
    return any(
        {layer.node.name, f"{layer.node.name}:"} & words for layer in space.groups[group].layers
    )


def _by_operator(space: Space, unbuildable: Array, built: Sequence[Point]) -> Array:
    """A choice that failed in two layers of one operator, and built in none, fails in all."""
    operators = np.array([group.operator for group in space.groups])
    counts = Counter((operators[g], choice) for g, choice in np.argwhere(unbuildable))
    wider = unbuildable.copy()
    for (operator, choice), count in counts.items():
        same = operators == operator
        if count > 1 and not any(choice in np.array(point.choices)[same] for point in built):
            wider[same, choice] = True
    return wider
