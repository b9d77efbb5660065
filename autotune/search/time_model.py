"""Predicting latency from the cost model, measured totals and the engine's own layer profile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from autotune.policy import Options
from autotune.search.cost import Costs
from autotune.search.records import Record
from autotune.search.regression import Observation, Regression, multipliers, tally
from autotune.search.space import CHOICES, Point, Space, as_array
from autotune.tensors import Array

_TOTAL_NOISE = 0.015
_PROFILE_NOISE = 0.5  # a profile also counts launch gaps, which a graph replay does not have
_PROFILED_TRIALS = 8
_PROFILED_CHOICES = [CHOICES.index(choice) for choice in ("fp16", "bf16", "fp32", "fp16_acc32")]

# How much an option is expected to change a term, and the doubt: for all terms, and for each.
_OPTION_EFFECTS = {"layout": (0.0, 0.125, 0.25), "fusions": (0.1, 0.05, 0.1)}
_OTHER_OPTION_EFFECT = (0.0, 0.03, 0.005)


class TimeModel:
    """Terms are first each class in each choice, then each pair of classes with a Cast between.

    Times are relative to the run's baseline. In simulation the cost model is the truth.
    """

    def __init__(self, space: Space, costs: Costs) -> None:
        self.space, self.costs = space, costs
        self.exact = space.backend == "simulate"
        self._regression = Regression()
        self._tables: dict[str, Array] = {}
        self._draws = np.zeros((1, 1))
        self._unit = 1 / costs.total(space.seeds()[0][1])
        classes = np.append(costs.classes, costs.class_count)
        self._kinds = {c: g.kind for c, g in zip(costs.classes, space.groups, strict=True)}
        ends = np.stack([classes[costs.sources], classes[costs.targets]], axis=1)
        self._pairs, inverse = np.unique(ends, axis=0, return_inverse=True)
        self._group_terms = costs.class_count * len(CHOICES)
        self._cast_rows = self._group_terms + 9 * inverse.reshape(-1)
        self._size = self._group_terms + 9 * len(self._pairs)
        self.tf32_means: dict[bool, bool] = {False: False, True: True}

    def modelled(self, point: Point) -> float:
        return self.costs.total(point) * self._unit

    def fit(self, trials: Sequence[tuple[Point, Record]]) -> None:
        observations = []
        self._tables.clear()
        for number, (point, record) in enumerate([] if self.exact else trials):
            assert record.cost is not None
            amounts = self._amounts(as_array([point]), point.options)[0]
            table = self._table(point.options)
            if amounts.any():
                noise = _TOTAL_NOISE * (10 if point.barriers else 1)
                observations.append(Observation(amounts, table, record.cost, noise))
            if number < _PROFILED_TRIALS:
                for row, share in self._profile(point, record).items():
                    one, value = slice(row, row + 1), share * record.cost
                    observations.append(
                        Observation(amounts[one], table[one], value, _PROFILE_NOISE)
                    )
        self._regression.fit(observations)

    def draw(self, variants: Sequence[Options], count: int, rng: np.random.Generator) -> None:
        for options in variants:
            self._table(options)
        self._draws = self._regression.draw(count, rng) * (not self.exact)

    def predict(self, choices: Array, options: Options) -> Array:
        """By candidate and draw; draw 0 is the mean."""
        scales = multipliers(self._draws, self._table(options))
        return np.asarray(self._amounts(choices, options) @ scales.T + 1e-12)

    def terms(self, options: Options, draw: int) -> tuple[Array, Array]:
        """Time by group and choice, and by link, written type and read type."""
        scales = multipliers(self._draws[draw : draw + 1], self._table(options))[0] * self._unit
        by_class = scales[: self._group_terms].reshape(-1, len(CHOICES))
        groups = self._prior(options) * by_class[self.costs.classes]
        casts = scales[self._cast_rows[:, None] + np.arange(9)] * self.costs.casts[:, None]
        return groups, casts.reshape(-1, 3, 3) * (1 - np.eye(3))

    def _prior(self, options: Options) -> Array:
        return self.costs.groups[self.tf32_means[options.tf32]]

    def _amounts(self, choices: Array, options: Options) -> Array:
        written, read = self.costs.cast_types(choices)
        rows = [self.costs.classes * len(CHOICES) + choices, self._cast_rows + 3 * written + read]
        groups = self._prior(options)[np.arange(choices.shape[1]), choices]
        amounts = np.hstack([groups, self.costs.casts * (written != read)])
        return tally(np.hstack(rows), amounts * self._unit, self._size)

    def _table(self, options: Options) -> Array:
        key = options.model_dump_json(exclude={"profile"})
        if key not in self._tables:
            self._tables[key] = self._make_table(options)
        return self._tables[key]

    def _make_table(self, options: Options) -> Array:
        factor = self._regression.factor
        changed = [
            name
            for each in self.space.alternatives
            for name, value in each.items()
            if getattr(options, name) == value
        ]

        def option_factors(*term: object) -> list[int]:
            found = []
            for name in changed:
                mean, shared, own = _OPTION_EFFECTS.get(name, _OTHER_OPTION_EFFECT)
                found += [factor(name, shared, mean), factor((name, *term), own)]
            return found

        rows = []
        overall = factor("overall", 1.0)
        for klass in range(self.costs.class_count):
            kind = self._kinds[klass]
            for choice in CHOICES:
                strict = kind != "pointwise" and not self.tf32_means[options.tf32]
                level = choice, strict and (choice == "fp32" or self.space.backend == "onnxruntime")
                shared = [factor(kind, 0.5), factor((kind, level), 0.3), factor(("as", level), 0.2)]
                own = [factor(klass, 0.3), factor((klass, level), 0.15)]
                rows.append([overall, *shared, *own, *option_factors(kind, level)])
        for source, target in self._pairs.tolist():
            kinds = self._kinds.get(source), self._kinds.get(target)
            for types in range(9):
                shared = [factor("cast", 0.7), factor(("cast", *kinds, types), 0.7)]
                own = [factor(("cast", source, target, types), 0.5), 0, 0]
                rows.append([overall, *shared, *own, *option_factors("cast")])
        return np.array(rows, np.intp).reshape(self._size, 6 + 2 * len(changed))

    def _profile(self, point: Point, record: Record) -> dict[int, float]:
        """The share of the engine's time that went to each class of products."""
        total = sum(ms for _, ms in record.kernels)
        products = {
            layer.node.name: (int(klass) * len(CHOICES) + choice, choice)
            for group, klass, choice in zip(
                self.space.groups, self.costs.classes, point.choices, strict=True
            )
            for layer in group.layers
            if layer.is_product
        }
        shares: defaultdict[int, float] = defaultdict(float)
        for layers, ms in record.kernels if total > 0 else ():
            found = [products[name] for name in layers if name in products]
            for row, choice in found:
                if choice in _PROFILED_CHOICES:
                    shares[row] += ms / total / len(found)
        return {row: share for row, share in shares.items() if share > 0.02}
