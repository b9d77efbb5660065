"""Finding the layer that makes a build fail, by delta debugging.

Each failed trial is compared with the nearest one that built. If they differ in one group, that
group's choice is to blame. Otherwise the point halfway between them is the next to try.

A choice that fails in two groups of a kind is dropped for the whole kind, but only once it has
failed alone in a group that no error named. Errors name just the groups that fail, so they say
nothing of the others.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.ir.layers import Layer
from autotune.ir.model import int_attribute
from autotune.precision.plan import make_plan
from autotune.search.setup import Observed
from autotune.search.space import Point, Space, lies_in
from autotune.spec.policy import Options
from autotune.spec.tensors import Array

_BY_FORMATS = {"tf32": True, "rescale": None, "multiply_windows": None}
"""The options that follow from a point's formats. Comparisons give them these values."""


@dataclass(frozen=True)
class Failures:
    unbuildable: Array
    """The choices that cannot be built, by group and format."""
    next_tests: list[tuple[Observed, Point]]
    """For each failure that is still unexplained, nearest to its cause first."""


def isolate(space: Space, trials: Sequence[Observed], allowed: Array) -> Failures:
    """Return what cannot be built, and the next tests. What is not `allowed` is explained."""
    built = [tried.point for tried in trials if tried.trial.failure is None]
    open_cases = []
    for tried in trials:
        alike = [point for point in built if _options(point) == _options(tried.point)]
        if tried.trial.failure is not None and alike:
            choices = np.array(tried.point.choices)
            nearest = min(alike, key=lambda point: np.count_nonzero(choices != point.choices))
            open_cases.append((tried, nearest, np.flatnonzero(choices != nearest.choices).tolist()))

    kinds, tests = _kinds(space), []
    named, isolated, unbuildable = np.zeros((3, *allowed.shape), bool)
    for failed, nearest, differing in sorted(open_cases, key=lambda case: len(case[2])):
        if not differing or not lies_in(failed.point, allowed):
            continue
        if culprits := differing if len(differing) == 1 else _named(space, failed, differing):
            evidence = isolated if len(differing) == 1 else named
            evidence[culprits, np.array(failed.point.choices)[culprits]] = True
            unbuildable = named | isolated
            for members, choice in _suspect_kinds(kinds, named | isolated, built):
                if (isolated & ~named)[members, choice].any():
                    unbuildable[members, choice] = True
        elif lies_in(failed.point, ~unbuildable):
            half = set(differing[: len(differing) // 2])
            pairs = enumerate(zip(failed.point.choices, nearest.choices, strict=True))
            halfway = tuple(bad if g in half else good for g, (bad, good) in pairs)
            tests.append((failed, replace(failed.point, choices=halfway)))

    known = {tried.point.choices for tried in trials}
    for members, choice in _suspect_kinds(kinds, unbuildable, built):
        unnamed = np.flatnonzero(members & (space.allowed & allowed & ~unbuildable)[:, choice])
        cases = (c for c in open_cases if choice in np.array(c[0].point.choices)[members])
        for g, (failed, nearest, _) in zip(unnamed[len(unnamed) // 2 :][:1], cases, strict=False):
            alone = (*nearest.choices[:g], choice, *nearest.choices[g + 1 :])
            if alone not in known:
                tests.append((failed, replace(nearest, choices=alone)))
    return Failures(unbuildable, tests)


def _options(point: Point) -> tuple[Options, tuple[str, ...]]:
    return point.options.changed(_BY_FORMATS), point.barriers


def _typed_by(space: Space, group: int) -> list[Layer]:
    layers = space.groups[group].layers
    return [
        *layers,
        *(passive for layer in layers for passive in space.layers.passive_beside(layer)),
    ]


def _named(space: Space, failed: Observed, among: Sequence[int]) -> list[int]:
    """Return the groups that gave its type to the node which a parser's error names."""
    words = {w.rstrip(":") for w in re.split(r"""[\s"',;()\[\]]+""", failed.trial.failure or "")}
    named = {g: {layer.node.name for layer in _typed_by(space, g)} & words for g in among}
    if len(set(map(frozenset, filter(None, named.values())))) != 1:
        return []
    types = make_plan(space.layers, failed.trial.policy).types
    results = [space.formats[choice].result for choice in failed.point.choices]
    return [g for g in among if results[g] in map(types.get, named[g])]


def _kinds(space: Space) -> Array:
    """Return a name for each group, which those that need the same kernels share."""
    by_group = (_typed_by(space, g) for g in range(len(space.groups)))
    return np.array([" ".join(sorted({_kind(space, la) for la in group})) for group in by_group])


def _kind(space: Space, layer: Layer) -> str:
    """Return the layer's operator, and for a convolution its rank and how its channels connect."""
    node, model = layer.node, space.layers.model
    if node.op_type not in ("Conv", "ConvTranspose"):
        return node.op_type
    weight = model.weights.get(node.input[1])
    shape = weight.shape if weight else model.shapes.get(node.input[1], ())
    if int_attribute(node, "group", 1) == 1:
        return f"{node.op_type}/{len(shape)}"
    return f"{node.op_type}/{len(shape)}/{'depthwise' if shape[1:2] == (1,) else 'grouped'}"


def _suspect_kinds(
    kinds: Array, unbuildable: Array, built: Sequence[Point]
) -> Iterator[tuple[Array, int]]:
    """Yield a kind's groups with each choice that failed in two of them, and built in none."""
    counts = Counter((kinds[g], int(choice)) for g, choice in np.argwhere(unbuildable))
    for (kind, choice), count in counts.items():
        members = kinds == kind
        if count > 1 and not any(choice in np.array(point.choices)[members] for point in built):
            yield members, choice
