"""Choosing the next point to build, by constrained expected improvement.

Candidates come from the knapsack and from local search. Each is scored on draws from the models'
posteriors: by the share of time that it saves, in the draws where it is accepted.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from autotune.search import quantisation
from autotune.search.assessment import Assessment
from autotune.search.models import knapsack
from autotune.search.models.latency import LatencyModel
from autotune.search.models.prior import Tf32
from autotune.search.space import Point, as_array, narrowed
from autotune.spec.policy import Options
from autotune.spec.tensors import Array

TIMING_NOISE = 0.01
NEIGHBOURS = 24
LEAST_IMPROVEMENT = 0.0005
"""The share of the time that a build must be expected to save."""
THRESHOLD_GROWTH = 1.5
"""The factor on that threshold for each build that saved nothing."""

_DRAWS = 96
_ENUMERABLE = 2500  # points
_LEAST_IMPROVEMENT_IN_SIMULATION = 0.0003
_LEAST_CHANCE = 0.03  # of being accepted, while nothing has been


class Acquisition:
    """One round of draws. `pending` are being built, and may yet set the time to beat."""

    def __init__(
        self, assessment: Assessment, pending: Sequence[Point], rng: np.random.Generator
    ) -> None:
        self._assessment, self._space, self._rng = assessment, assessment.setup.space, rng
        leaders = filter(None, dict.fromkeys([assessment.best, assessment.fastest_feasible]))
        self._centres = [self._space.as_built(tried.point, tried.trial) for tried in leaders]
        self._best, self._pending = self._centres[0] if assessment.best else None, pending
        self._variants = self._options_to_try()
        self._usable = quantisation.usable(assessment, pending)
        timed = [
            (tried.point, tried.trial)
            for tried in assessment.trials
            if tried.trial.failure is None and not tried.is_flag
        ]
        variants = [*self._variants, *(point.options for point in pending)]
        self._latency = LatencyModel(
            self._space, assessment.setup.costs, assessment.tf32, timed, variants
        )
        self._time_draws = self._latency.sample(_DRAWS, rng)
        self._error_draws = assessment.errors.sample(_DRAWS, rng)

    def ranked(self) -> Iterator[Point]:
        """Yield the points whose expected improvement is worth a build, the largest first."""
        candidates = [(self._candidates(options), options) for options in self._variants]
        times = np.vstack([self._times(*batch) for batch in candidates])
        accepted = np.vstack([self._accepted(*batch) for batch in candidates])
        to_beat = np.full(_DRAWS, 2 * times.max())
        for point in filter(None, (self._best, *self._pending)):
            row = as_array([point]), point.options
            counts = point is self._best or self._accepted(*row)[0]
            to_beat = np.minimum(to_beat, np.where(counts, self._times(*row)[0], np.inf))

        timed = self._space.traits.timed
        saved = 1 - (TIMING_NOISE if timed else 0) - times / to_beat
        improvement = (np.maximum(saved, 0) * accepted).mean(axis=1)
        least = LEAST_IMPROVEMENT * THRESHOLD_GROWTH ** (
            self._assessment.fruitless + len(self._pending)
        )
        least = least if timed else _LEAST_IMPROVEMENT_IN_SIMULATION
        least = least if self._best else _LEAST_CHANCE / 2  # each then saves about half
        rows = [(row, options) for batch, options in candidates for row in batch]
        for index in np.argsort(-improvement, kind="stable"):
            if improvement[index] < least:
                return
            yield self._point(*rows[index])

    def most_accurate(self) -> Point:
        """Return the point whose predicted error is the least."""
        by_variant = []
        for options in self._variants:
            terms = self._assessment.errors.terms(options.tf32, self._error_draws)
            errors = np.where(self._allowed(options), terms, np.inf)
            by_variant.append(
                (errors.min(axis=1).sum(), self._point(errors.argmin(axis=1), options))
            )
        return min(by_variant, key=lambda pair: pair[0])[1]

    def _point(self, choices: Array, options: Options) -> Point:
        return Point(tuple(choices.tolist()), options, self._assessment.repairs.barriers)

    def _times(self, choices: Array, options: Options) -> Array:
        return self._latency.predict(choices, options, self._time_draws)[:, 1:]

    def _accepted(self, choices: Array, options: Options) -> Array:
        excess = self._assessment.errors.excess(choices, options.tf32, self._error_draws, self._rng)
        return excess[:, 1:] <= 0

    def _options_to_try(self) -> list[Options]:
        """Return the best candidate's options, and those with TF32 switched or a rewrite on.

        On ONNX Runtime the best candidate may be plain fp32, which is faster in NCHW. Mixes tend to
        be faster in NHWC, so that layout is then tried as well, with TF32 on.
        """
        space, tf32_matters = self._space, self._assessment.tf32 is Tf32.AS_ASKED
        centre = self._best.options if self._best else space.usual_options
        if not tf32_matters:
            centre = centre.model_copy(update={"tf32": True})
        changes: list[Mapping[str, Any]] = [{"tf32": not centre.tf32}] * tf32_matters
        changes += space.early_alternatives
        if centre.layout != space.usual_options.layout:
            changes.append({"tf32": True, "layout": space.usual_options.layout})
        return [centre, *(o for c in changes if (o := centre.changed(c)) != centre)]

    def _allowed(self, options: Options) -> Array:
        if self._assessment.tf32.applies(options.tf32):
            return self._usable
        return narrowed(self._usable, np.array([f.needs_tf32 for f in self._space.formats]))

    def _candidates(self, options: Options) -> Array:
        """Return choices by candidate and group. A small space is listed whole."""
        allowed, costs = self._allowed(options), self._assessment.setup.costs
        if np.log(allowed.sum(axis=1)).sum() <= math.log(_ENUMERABLE):
            return np.array(list(itertools.product(*map(np.flatnonzero, allowed))), np.intp)
        errors = self._assessment.errors.terms(options.tf32, self._error_draws)
        times, casts = self._latency.terms(options, self._time_draws[0])
        batches = [knapsack.solve(costs, times, casts, errors, allowed)]
        for centre in self._centres:
            batches.append(self._neighbours(np.array(centre.choices), times, errors, allowed))
        rows = np.vstack(batches)
        return np.asarray(rows[allowed[np.arange(len(allowed)), rows].all(axis=1)])

    def _neighbours(self, best: Array, times: Array, errors: Array, allowed: Array) -> Array:
        """Return `best` with the most promising savings and raises: alone, together and traded."""
        groups = np.arange(len(best))
        saved = times[groups, best][:, None] - times
        added = errors - errors[groups, best][:, None]

        def top(merit: Array, wanted: Array) -> list[tuple[int, int]]:
            order = np.argsort(-np.where(wanted & allowed, merit, -np.inf), axis=None)
            moves = [divmod(int(i), times.shape[1]) for i in order[:NEIGHBOURS]]
            return [move for move in moves if wanted[move] and allowed[move]]

        def a_few(moves: list[tuple[int, int]]) -> list[tuple[int, int]]:
            return [moves[i] for i in self._rng.permutation(len(moves))[: self._rng.integers(1, 4)]]

        savings = top(saved / (np.maximum(added, 0) + 0.01), saved > 0)
        raises = top(-added / (np.abs(saved) + 1e-9), added < 0)
        plans = [[move] for move in savings]
        plans += [moves[:n] for moves in (savings, raises) for n in range(len(moves) + 1)]
        if savings and raises:
            plans += [a_few(savings) + a_few(raises) for _ in range(3 * NEIGHBOURS)]
        rows = np.tile(best, (len(plans), 1))
        for row, plan in zip(rows, plans, strict=True):
            for group, choice in reversed(plan):
                row[group] = choice
        return rows
