"""Predicting latency: the roofline estimate, rescaled by the measured latencies."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from autotune.ir.groups import Kind
from autotune.search.history import Trial
from autotune.search.models.cost import Costs
from autotune.search.models.prior import Tf32
from autotune.search.models.regression import Factors, Observation, fit, multipliers, tally, totals
from autotune.search.space import Point, Space, as_array
from autotune.spec.policy import Options
from autotune.spec.tensors import Array

_TOTAL_NOISE = 0.015
_UNMODELLED_NOISE = 0.15  # for barriers, and for another form of the graph

# The log of what an option does to a term: its mean, and its spread for all terms and for each.
_OPTION_EFFECTS = {
    "layout": (0.0, 0.125, 0.25),
    "fusions": (0.1, 0.05, 0.1),
}
_KERNEL_SAVING_EFFECT = (0.0, 0.1, 0.02)
_OTHER_OPTION_EFFECT = (0.0, 0.03, 0.005)


class LatencyModel:
    """This predicts latency over the baseline's, for the options of `trials` and `variants`.

    In simulation nothing is timed, and it stays at the prior. The terms are each class of groups in
    each format, then each pair of classes with a Cast between them, for each pair of types.
    """

    def __init__(
        self,
        space: Space,
        costs: Costs,
        tf32: Tf32,
        trials: Sequence[tuple[Point, Trial]],
        variants: Sequence[Options],
    ) -> None:
        self._space, self._costs, self._tf32 = space, costs, tf32
        self._formats, self._types = len(space.formats), len(costs.types)
        classes = np.append(costs.classes, len(costs.kinds))
        ends = np.stack([classes[costs.sources], classes[costs.targets]], axis=1)
        self._pairs, pair_of_link = np.unique(ends, axis=0, return_inverse=True)
        self._group_rows = costs.classes * self._formats
        first_cast = len(costs.kinds) * self._formats
        self._cast_rows = first_cast + self._types**2 * pair_of_link.reshape(-1)
        self._size = first_cast + self._types**2 * len(self._pairs)

        factors = Factors()
        distinct = dict.fromkeys(map(self._variant, [*(p.options for p, _ in trials), *variants]))
        self._tables = {variant: self._factor_table(factors, *variant) for variant in distinct}
        observations = []
        for point, trial in trials if space.traits.timed else []:
            assert trial.cost is not None
            amounts = self._amounts(as_array([space.as_built(point, trial)]), point.options)[0]
            table = self._tables[self._variant(point.options)]
            if amounts.any():
                is_rough = point.barriers or space.place(trial).other_form
                noise = _UNMODELLED_NOISE if is_rough else _TOTAL_NOISE
                observations.append(Observation(amounts, table, trial.cost, noise))
        self._posterior = fit(factors, observations)

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Return the posterior's mean, and then `count` draws."""
        draws = self._posterior.sample(count, rng)
        return draws if self._space.traits.timed else np.zeros_like(draws)

    def predict(self, choices: Array, options: Options, draws: Array) -> Array:
        """Return the latency by candidate and draw."""
        scales = multipliers(draws, self._tables[self._variant(options)])
        return totals(self._amounts(choices, options), scales) + 1e-12

    def terms(self, options: Options, draw: Array) -> tuple[Array, Array]:
        """Return the times by group and format, and by link, written type and read type."""
        costs, types = self._costs, self._types
        scales = multipliers(draw[None], self._tables[self._variant(options)])[0] * costs.unit
        groups = self._prior(options) * scales[self._group_rows[:, None] + np.arange(self._formats)]
        casts = scales[self._cast_rows[:, None] + np.arange(types**2)]
        return groups, casts.reshape(-1, types, types) * costs.casts

    def _prior(self, options: Options) -> Array:
        return self._costs.groups[self._tf32.applies(options.tf32)]

    def _amounts(self, choices: Array, options: Options) -> Array:
        """Return the prior time by candidate and term."""
        written, read = self._costs.cast_types(choices)
        rows = [self._group_rows + choices, self._cast_rows + self._types * written + read]
        groups = self._prior(options)[np.arange(choices.shape[1]), choices]
        amounts = np.hstack([groups, self._costs.casts[np.arange(read.shape[1]), written, read]])
        return tally(np.hstack(rows), amounts * self._costs.unit, self._size)

    def _variant(self, options: Options) -> tuple[bool, tuple[str, ...]]:
        """Return whether products may use TF32, and which options differ from their defaults."""
        changes = (item for change in self._space.alternatives for item in change.items())
        changed = tuple(name for name, value in changes if getattr(options, name) == value)
        return self._tf32.applies(options.tf32), changed

    def _factor_table(self, factors: Factors, tf32: bool, changed: Sequence[str]) -> Array:
        """Return each term's factors, from the most widely shared to its own."""

        def by_option(*term: Hashable) -> list[int]:
            indices = []
            for name in changed:
                early = any(name in change for change in self._space.early_alternatives)
                usual = _KERNEL_SAVING_EFFECT if early else _OTHER_OPTION_EFFECT
                mean, shared, own = _OPTION_EFFECTS.get(name, usual)
                indices += [factors(name, shared, mean), factors((name, *term), own)]
            return indices

        rows, overall, kinds = [], factors("overall", 1.0), [*self._costs.kinds, None]
        for klass, kind in enumerate(self._costs.kinds):
            for choice in range(self._formats):
                gated = choice == self._costs.fp32 or self._space.traits.tf32_gates_fp16
                kernel = choice, gated and not tf32 and kind is not Kind.POINTWISE
                shared = [factors(kind, 0.5), factors((kind, kernel), 0.3), factors(kernel, 0.2)]
                own = [factors(klass, 0.3), factors((klass, kernel), 0.15)]
                rows.append([overall, *shared, *own, *by_option(kind, kernel)])
        for source, target in self._pairs.tolist():
            for types in range(self._types**2):
                between = factors(("cast", kinds[source], kinds[target], types), 0.7)
                own = [factors(("cast", source, target, types), 0.5), 0, 0]
                rows.append([overall, factors("cast", 0.7), between, *own, *by_option("cast")])
        return np.array(rows, np.intp).reshape(self._size, 6 + 2 * len(changed))
