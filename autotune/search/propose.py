"""Choosing the next policy to build: the candidate with the largest expected gain."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.policy import Options
from autotune.search import knapsack
from autotune.search.error_model import ErrorModel
from autotune.search.explore import tpe_neighbours
from autotune.search.hotspots import without_hotspots
from autotune.search.records import Record
from autotune.search.space import NEEDS_TF32, Point, Space, as_array
from autotune.search.time_model import TimeModel
from autotune.tensors import Array

TIMING_NOISE = 0.01

_DRAWS = 96
_ENUMERABLE = 2500
_NEIGHBOURS = 24
_LEAST_GAIN = 0.003
_LEAST_CHANCE = 0.03
_FROM_PROFILE = "mix from the profile"
_MOST_FROM_PROFILE = 2
_NEGLIGIBLE = 0.01  # of the allowed variance


@dataclass(frozen=True)
class Situation:
    trials: Sequence[tuple[Point, Record]]
    best: Point | None
    pending: Sequence[Point]
    allowed: Array
    """By group and choice."""
    tf32_matters: bool
    barriers: tuple[str, ...]


class Proposer:
    def __init__(self, space: Space, times: TimeModel, errors: ErrorModel) -> None:
        self.space, self.times, self.errors = space, times, errors

    def propose(
        self, now: Situation, is_new: Callable[[Point], bool], rng: np.random.Generator
    ) -> tuple[str, Point] | None:
        """None where no predicted gain exceeds timing noise. Both models must have been fitted."""
        if not self.space.groups:
            return None
        variants = self._variants(now)
        known = [point for point in (now.best, *now.pending) if point is not None]
        self.times.draw([*variants, *(point.options for point in known)], _DRAWS, rng)
        self.errors.draw(_DRAWS, rng)

        candidates: list[tuple[str, Array, Options]] = []
        times, passes = [], []
        for options in variants:
            for label, rows in self._candidates(now, options, options is variants[0], rng):
                candidates += [(label, row, options) for row in rows]
                times.append(self.times.predict(rows, options)[:, 1:])
                passes.append(self.errors.excess(rows, options.tf32, rng)[:, 1:] <= 0)
        time, passing = np.vstack(times), np.vstack(passes)

        to_beat = np.full(_DRAWS, 2 * time.max())
        for point in known:
            rows = as_array([point])
            its = self.times.predict(rows, point.options)[0, 1:]
            if point is not now.best:  # a build in flight may yet set the bar
                its[self.errors.excess(rows, point.options.tf32, rng)[0, 1:] > 0] = np.inf
            to_beat = np.minimum(to_beat, its)
        noise = 0.0 if self.times.exact else TIMING_NOISE
        gains = (np.maximum(1 - noise - time / to_beat, 0) * passing).mean(axis=1)
        least = _LEAST_GAIN / (10 if self.times.exact else 1) if now.best else _LEAST_CHANCE / 2
        for index in np.argsort(-gains, kind="stable"):
            if gains[index] < least:
                break
            label, row, options = candidates[index]
            if is_new(point := Point(tuple(row.tolist()), options, now.barriers)):
                return label, point
        if now.best and not now.pending and is_new(point := self._polished(now, now.best)):
            return _FROM_PROFILE, point
        if now.best is None and is_new(point := self._most_accurate(now, variants)):
            return "most accurate", point
        return None

    def _variants(self, now: Situation) -> list[Options]:
        """The best candidate's options, and those one change away."""
        centre = (now.best or self.space.seeds()[0][1]).options
        if not now.tf32_matters or now.best is None:
            centre = centre.model_copy(update={"tf32": True})
        changes: list[Mapping[str, object]] = [{"tf32": not centre.tf32}] * now.tf32_matters
        for each in self.space.alternatives:
            applied = all(getattr(centre, name) == value for name, value in each.items())
            undo = {name: getattr(self.space.base, name) for name in each}
            changes.append(undo if applied else each)
        return [centre, *(centre.model_copy(update=change) for change in changes)]

    def _allowed(self, now: Situation, options: Options) -> Array:
        useful = now.allowed & ~(NEEDS_TF32 & (not self.errors.tf32_means[options.tf32]))
        return np.where(useful.any(axis=1, keepdims=True), useful, now.allowed)

    def _candidates(
        self, now: Situation, options: Options, central: bool, rng: np.random.Generator
    ) -> list[tuple[str, Array]]:
        allowed = self._allowed(now, options)
        if np.log(allowed.sum(axis=1)).sum() <= math.log(_ENUMERABLE):
            every = itertools.product(*(np.flatnonzero(row) for row in allowed))
            return [("mix", np.array(list(every), np.intp))]
        errors = self.errors.terms(options.tf32)
        found = []
        for draw in range(3 if central and not self.times.exact else 1):
            times, casts = self.times.terms(options, draw)
            found.append(("mix", knapsack.solve(self.times.costs, times, casts, errors, allowed)))
        if now.best is not None:
            best = as_array([now.best])[0]
            found.append(("mix", self._neighbours(best, options, errors, allowed, rng)))
            if central:
                near = tpe_neighbours(now.trials, best, allowed, self.errors.problem.checks, rng)
                found.append(("mix from TPE", near))
        groups = np.arange(len(allowed))
        kept = ((label, rows[allowed[groups, rows].all(axis=1)]) for label, rows in found)
        return [(label, rows) for label, rows in kept if len(rows)]

    def _neighbours(
        self, best: Array, options: Options, errors: Array, allowed: Array, rng: np.random.Generator
    ) -> Array:
        """The best's most promising savings: alone, together, and paid for by a raise elsewhere."""
        times = self.times.terms(options, 0)[0]
        groups = np.arange(len(best))
        saved = times[groups, best][:, None] - times
        added = errors - errors[groups, best][:, None]

        def top(merit: Array, wanted: Array) -> list[tuple[int, int]]:
            order = np.argsort(-np.where(wanted & allowed, merit, -np.inf), axis=None)
            moves = [divmod(int(i), times.shape[1]) for i in order[:_NEIGHBOURS]]
            return [move for move in moves if wanted[move] and allowed[move]]

        savings = top(saved / (np.maximum(added, 0) + 0.01), saved > 0)
        raises = top(-added / (np.abs(saved) + 1e-9), added < 0)
        plans = [[], *([move] for move in savings), *(savings[:n] for n in range(2, len(savings)))]
        for _ in range(3 * _NEIGHBOURS if savings and raises else 0):
            picked = [
                rng.permutation(len(moves))[: rng.integers(1, 4)] for moves in (savings, raises)
            ]
            plans.append([savings[i] for i in picked[0]] + [raises[i] for i in picked[1]])
        rows = np.tile(best, (len(plans), 1))
        for row, plan in zip(rows, plans, strict=True):
            for group, choice in reversed(plan):
                row[group] = choice
        return rows

    def _polished(self, now: Situation, best: Point) -> Point:
        """Profiles also mislead, since fusions move time between layers, so tries are few."""
        tries = sum(r.label == _FROM_PROFILE and not r.reused for _, r in now.trials)
        if tries >= _MOST_FROM_PROFILE:
            return best
        errors = self.errors.terms(best.options.tf32)
        own = errors[np.arange(len(errors)), list(best.choices)]
        acceptable = self._allowed(now, best.options) & (errors <= own[:, None] + _NEGLIGIBLE)
        return without_hotspots(self.space, now.trials, best, acceptable)

    def _most_accurate(self, now: Situation, variants: Sequence[Options]) -> Point:
        points = []
        for options in variants[: 1 + now.tf32_matters]:
            errors = np.where(self._allowed(now, options), self.errors.terms(options.tf32), np.inf)
            point = Point(tuple(errors.argmin(axis=1).tolist()), options, now.barriers)
            points.append((errors.min(axis=1).sum(), point))
        return min(points, key=lambda pair: pair[0])[1]
