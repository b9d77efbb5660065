"""Telling a harmless tie in TopK or ArgMax from a wrong pick.

The engine's picks are accepted where the reference's own scores for them are within a tolerance
of the scores of the reference's picks. The rest of the reference is then computed again from the
accepted picks, so that whatever they gather is compared like any other value.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autotune.budget import Budget, Check
from autotune.compare import scale_of
from autotune.graph.cpu import CpuModel
from autotune.graph.model import Model
from autotune.graph.selections import Selection, after_picks
from autotune.tensors import Array, Tensors

_FARTHEST_RANK = 12


@dataclass(frozen=True)
class Matched:
    expected: Tensors
    ties: int = 0
    gap: float = 0.0
    """The tolerance that would have accepted every pick, where some were refused."""


class Ties:
    """`inner` holds, for each sample, the reference's scores, picks and what follows them."""

    def __init__(
        self,
        model: Model,
        selections: Sequence[Selection],
        inner: Sequence[Tensors],
        budget: Budget,
        checks: Sequence[Check],
    ) -> None:
        self._tail = after_picks(model, selections)
        self._selections, self._inner = selections, inner
        self._budget, self._checks = budget, checks
        self._shifted: dict[tuple[int, str, int], Tensors] = {}

    def match(self, index: int, found: Tensors, expected: Tensors) -> Matched:
        inner = self._inner[index]
        accepted: Tensors = {}
        ties, needed = 0, 0.0
        for selection in self._selections:
            if any(
                n not in found or found[n].shape != expected[n].shape for n in selection.affects
            ):
                continue
            scores, theirs = _along_last_axis(selection, inner)
            tolerance = self._tolerance(selection, scores)
            ours = self._picks(index, selection, found, expected)
            if ours is None or not _distinct_and_in_range(ours, scores.shape[-1]):
                continue
            picked = [np.take_along_axis(scores, picks, -1) for picks in (ours, theirs)]
            with np.errstate(invalid="ignore"):
                gaps = np.where(picked[0] == picked[1], 0, np.abs(picked[0] - picked[1]))
            tied = (ours != theirs) & (gaps <= tolerance)
            if gaps.max(initial=0) > tolerance:
                needed = max(needed, float(gaps.max()))
            if tied.any():
                ties += int(tied.sum())
                accepted[selection.picks] = _like(selection, inner, np.where(tied, ours, theirs))
        if accepted:
            expected = {**expected, **self._after(index, accepted)}
        return Matched(expected, ties, needed)

    @cached_property
    def _run(self) -> CpuModel:
        return CpuModel(self._tail)

    def _after(self, index: int, picks: Tensors) -> Tensors:
        inner = {**self._inner[index], **picks}
        return self._run({spec.name: inner[spec.name] for spec in self._tail.inputs})

    def _tolerance(self, selection: Selection, scores: Array) -> float:
        limits = [c.limit for c in self._checks if c.output in selection.carriers and not c.exact]
        unit = {"abs": 1.0, "rel": scale_of(scores)}.get(self._budget.metric_name, 0.0)
        return max(2 * unit * min(limits, default=0.0), self._budget.tie_tol or 0.0)

    def _picks(
        self, index: int, selection: Selection, found: Tensors, expected: Tensors
    ) -> Array | None:
        """The engine's picks: read off an output, or inferred from what they gathered."""
        inner = self._inner[index]
        if selection.shown_as:
            shown = found[selection.shown_as[0]].astype(np.int64)
            given = {**inner, selection.picks: shown.reshape(inner[selection.picks].shape)}
            return _along_last_axis(selection, given)[1]

        shape = inner[selection.picks].shape
        names = [n for n in selection.affects if _has_a_row_per_pick(expected[n].shape, shape)]
        scores, theirs = _along_last_axis(selection, inner)
        if not names or not theirs.size:
            return None
        order = np.argsort(-scores if selection.largest else scores, axis=-1, kind="stable")
        ranks = np.take_along_axis(np.argsort(order, axis=-1), theirs, -1)
        best, distance = theirs, self._distance(selection, index, names, found, expected)
        for shift in sorted(range(-_FARTHEST_RANK, _FARTHEST_RANK + 1), key=abs)[1:]:
            if (distance <= 1).all():
                break
            picks = np.take_along_axis(order, np.clip(ranks + shift, 0, order.shape[-1] - 1), -1)
            key = index, selection.picks, shift
            if key not in self._shifted:
                given = {selection.picks: _like(selection, inner, picks)}
                self._shifted[key] = self._after(index, given)
            other = self._distance(selection, index, names, found, self._shifted[key])
            closer = (distance > 1) & (other < distance)
            best, distance = np.where(closer, picks, best), np.where(closer, other, distance)
        return best

    def _distance(
        self, selection: Selection, index: int, names: list[str], found: Tensors, other: Tensors
    ) -> Array:
        """For each pick, how far its rows are from `other`'s, as a share of their limit."""
        inner = self._inner[index]
        picks = inner[selection.picks]
        worst = np.zeros(picks.size)
        for name in names:
            limit = max((c.limit for c in self._checks if c.output == name), default=0.0)
            if self._budget.metric_name == "rel":
                limit *= scale_of(other[name])
            gap = np.abs(found[name].astype(np.float64) - other[name]).reshape(picks.size, -1)
            worst = np.fmax(worst, gap.max(axis=1, initial=0) / max(limit, 1e-30))
        given = {**inner, selection.picks: worst.reshape(picks.shape)}
        return _along_last_axis(selection, given)[1]


def _along_last_axis(selection: Selection, inner: Tensors) -> tuple[Array, Array]:
    scores, picks = inner[selection.scores].astype(np.float64), inner[selection.picks]
    if picks.ndim < scores.ndim:
        picks = np.expand_dims(picks, selection.axis)
    return np.moveaxis(scores, selection.axis, -1), np.moveaxis(picks, selection.axis, -1)


def _like(selection: Selection, inner: Tensors, picks: Array) -> Array:
    """Undo `_along_last_axis`."""
    moved = np.moveaxis(picks, -1, selection.axis)
    return np.asarray(moved.reshape(inner[selection.picks].shape), order="C")


def _distinct_and_in_range(picks: Array, size: int) -> bool:
    repeats = np.diff(np.sort(picks, axis=-1), axis=-1) == 0
    return bool(((picks >= 0) & (picks < size)).all() and not repeats.any())


def _has_a_row_per_pick(output: tuple[int, ...], picks: tuple[int, ...]) -> bool:
    count = int(np.prod(picks))
    return count in np.cumprod([1, *output]).tolist()
