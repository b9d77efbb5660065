"""Predicting error: the probes' variances, rescaled by what real builds show.

The root mean square is modelled, because it is steady. Where the largest error decides, each
group's variance is then weighted by its part in that. How the result turns into the user's metric,
and so into a pass or a miss, is learned for each check.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from autotune.formats import BF16, FORMATS, FP16, FP32
from autotune.measure.problem import Problem
from autotune.search.cost import Costs
from autotune.search.records import Record
from autotune.search.regression import Observation, Regression, multipliers, tally
from autotune.search.space import CHOICES, Point, Space, as_array
from autotune.sensitivity.result import SOURCES, Sensitivity
from autotune.tensors import Array

_PARTS = (*SOURCES, "accumulation", "remainder", "floor")
_BF16_VARIANCE = 64.0  # three bits fewer
_REMAINDER = 1e-4  # of an operand's variance that compensation leaves
_RMS_NOISE = 0.12
_MOST_CHECKS = 6
_LEAST_SCATTER = 0.1


class ErrorModel:
    def __init__(self, space: Space, costs: Costs, found: Sensitivity, problem: Problem) -> None:
        self.space, self.problem, self.probed = space, problem, found.probed
        self.tf32_means: dict[bool, bool] = {False: False, True: True}
        self.most_luck = math.inf
        """How far, as a logarithm, a pass may owe itself to a lucky largest error."""
        self.smooth = problem.smooth
        self._variances = {tf32: _variances(space, found, tf32) for tf32 in (False, True)}
        self._emphasis = found.emphasis()
        self.usable = np.asarray(np.isfinite(self._variances[True]).all(axis=(2, 3)))
        """By group and choice: it neither overflows nor gives a NaN."""
        self._regression = Regression()
        self._rows = costs.classes * len(CHOICES)
        self._size = costs.class_count * len(CHOICES)
        self._table = self._make_table(costs)
        self._checks = list(range(len(problem.checks)))[:_MOST_CHECKS]
        self._scales = np.ones((1, self._size, len(_PARTS)))
        self._lines: list[tuple[Array, Array, float]] = []
        self._offsets = np.zeros((1, len(self._checks)))

    def prior_rms(self, point: Point, tf32: bool) -> Array:
        """By check, from the probes alone."""
        return np.asarray(np.sqrt(self._prior(point, tf32).sum(axis=(0, 1))))

    def tail(self, point: Point) -> Array:
        """By check, a factor on its RMS: below one if it spares the groups of the largest error."""
        by_group = self._prior(point, self.tf32_means[point.options.tf32]).sum(axis=1)
        by_group = np.where(np.isfinite(by_group), by_group, 0)
        total = by_group.sum(axis=0)
        weighted = (by_group * self._emphasis).sum(axis=0)
        return np.asarray(np.sqrt(np.divide(weighted, total, np.ones_like(total), where=total > 0)))

    def prior_parts(self, point: Point, tf32: bool) -> Array:
        """The weighted variances that the policy's own roundings add, by group, part and check."""
        own = self._prior(point, tf32)[:, : _PARTS.index("floor")]
        return np.asarray(own * self._emphasis[:, None])

    def fit(
        self, trials: Sequence[tuple[Point, Record]], strain: Callable[[Record], Array]
    ) -> None:
        """`strain` says, by check, how a trial stands to the aim. One or less is a pass."""
        checks = self.problem.checks
        trials = [(p, r) for p, r in trials if np.isfinite(self.prior_rms(p, True)).all()]
        used = np.array([strain(r) for _, r in trials]).reshape(-1, len(checks))
        self._checks = np.argsort(-np.minimum(used, 1e6).sum(axis=0))[:_MOST_CHECKS].tolist()
        observations = []
        for point, record in trials:
            amount = self._amounts(as_array([point]), self._finite(point.options.tf32))[0]
            for column, c in enumerate(self._checks):
                rms = record.rms[checks[c].label]
                if self.smooth[c] and rms and amount[..., column].any():
                    own = np.full((len(self._table), 1), self._regression.factor(("check", c), 0.3))
                    table = np.hstack([self._table, own])
                    noise = 2 * _RMS_NOISE * math.sqrt(len(self._checks))
                    observations.append(
                        Observation(amount[..., column].ravel(), table, rms**2, noise)
                    )
        self._regression.fit(observations)
        scales = multipliers(self._regression.draw(0, np.random.default_rng(0)), self._table)[0]
        amounts = (self._amounts(as_array([p]), self._weighted(p.options.tf32)) for p, _ in trials)
        fitted = np.array([scales @ a.reshape(len(scales), -1) for a in amounts])
        levels = 0.5 * np.log(fitted.reshape(-1, len(self._checks)) + 1e-300)
        self._lines = [
            self._threshold(levels[:, column], used[:, c], bool(self.smooth[c]))
            for column, c in enumerate(self._checks)
        ]

    def draw(self, count: int, rng: np.random.Generator) -> None:
        draws = self._regression.draw(count, rng)
        self._scales = multipliers(draws, self._table).reshape(count + 1, self._size, len(_PARTS))
        self._offsets = np.array(
            [[grid @ odds, *rng.choice(grid, count, p=odds)] for grid, odds, _ in self._lines]
        ).T

    def excess(self, choices: Array, tf32: bool, rng: np.random.Generator) -> Array:
        """By candidate and draw, the log of how far the worst check is over the aim."""
        amounts = self._amounts(choices, self._weighted(tf32))
        flat = self._scales.reshape(len(self._scales), -1)
        worst = np.full((len(choices), len(flat)), -np.inf)
        for column, (_, _, scatter) in enumerate(self._lines):
            variance = amounts[..., column].reshape(len(choices), -1) @ flat.T
            luck = np.maximum(rng.normal(0, scatter, worst.shape), -self.most_luck)
            luck[:, 0] = 0
            level = 0.5 * np.log(variance + 1e-300)
            worst = np.maximum(worst, level - self._offsets[:, column] + luck)
        fails = ~np.asarray(self.usable[np.arange(choices.shape[1]), choices].all(axis=1))
        return np.where(fails[:, None], np.inf, worst)

    def terms(self, tf32: bool) -> Array:
        """By group and choice, the share of the allowed variance that it takes."""
        scales = self._scales[0][self._rows[:, None] + np.arange(len(CHOICES))]
        variances = np.einsum("gkpc,gkp->gkc", self._weighted(tf32), scales)
        return np.asarray(variances @ np.exp(np.clip(-2 * self._offsets[0], -600, 600)))

    def _prior(self, point: Point, tf32: bool) -> Array:
        """By group, part and check."""
        return np.asarray(self._variances[tf32][np.arange(len(point.choices)), list(point.choices)])

    def _weighted(self, tf32: bool) -> Array:
        return np.asarray(self._finite(tf32) * self._emphasis[:, None, None, self._checks])

    def _finite(self, tf32: bool) -> Array:
        variances = self._variances[self.tf32_means[tf32]][..., self._checks]
        return np.where(np.isfinite(variances), variances, 0)

    def _amounts(self, choices: Array, variances: Array) -> Array:
        """By candidate, class and choice, part, and check."""
        groups = np.arange(choices.shape[1])
        amounts = np.empty((len(choices), self._size, *variances.shape[2:]))
        for part, column in np.ndindex(*variances.shape[2:]):
            chosen = variances[groups, choices, part, column]
            amounts[..., part, column] = tally(self._rows + choices, chosen, self._size)
        return amounts

    def _make_table(self, costs: Costs) -> Array:
        factor = self._regression.factor
        kinds = {c: g.kind for c, g in zip(costs.classes, self.space.groups, strict=True)}
        overall = factor("overall", 0.7 if self.probed else 4.0)
        rows = [
            [
                overall,
                factor((kinds[klass], part), 0.5 if part in SOURCES else 1.5),
                factor((kinds[klass], choice, part), 0.3),
                factor((klass, part), 0.4 if self.probed else 1.0),
            ]
            for klass in range(costs.class_count)
            for choice in CHOICES
            for part in _PARTS
        ]
        return np.array(rows, np.intp).reshape(-1, 4)

    def _threshold(self, levels: Array, used: Array, smooth: bool) -> tuple[Array, Array, float]:
        """The odds of each level (log RMS) being the one at which a check starts to miss."""
        power = 2.0 if self.problem.budget.metric_name == "cosine" else 1.0
        graded = smooth & (used > 0) & np.isfinite(used)
        distance = np.log(np.where(graded, used, 1.0)) / power
        implied = levels - distance
        if self.problem.budget.metric_name == "custom" and np.ptp(levels[graded].tolist() or 0) > 1:
            slope = np.polyfit(levels[graded], distance[graded], 1)[0]
            distance /= np.clip(slope, 0.25, 4)
            implied = levels - distance
        doubt = 1 + np.abs(distance)  # a trial far from the budget says less about it
        scatter = 0.6
        if graded.any():
            weights = graded / doubt**2
            centre = implied @ weights / weights.sum()
            squares = (implied - centre) ** 2 @ weights
            scatter = max(math.sqrt((squares + 0.15**2) / (weights.sum() + 1)), _LEAST_SCATTER)
            grid = centre + np.linspace(-2, 2, 201)
        else:
            known = levels[levels > -300].tolist() or [0.0]
            grid = np.linspace(min(known) - 3, max(known) + 3, 201)
        gaps = (grid[:, None] - levels) * np.where(used <= 1, 1, -1)
        censored = -np.logaddexp(0, -1.7 * gaps / scatter)
        direct = -0.5 * ((grid[:, None] - implied) / (scatter * doubt)) ** 2
        log_odds = np.where(graded, direct, censored).sum(axis=1)
        odds = np.exp(log_odds - log_odds.max())
        return grid, odds / odds.sum(), scatter


def _variances(space: Space, found: Sensitivity, tf32: bool) -> Array:
    """By group, choice, part and check."""
    probed = found.variances()
    finite = np.where(np.isfinite(probed), probed, 0)
    least = 1e-4 * finite.sum(axis=(0, 1)) / max(len(probed), 1) + 1e-24  # none is truly zero
    probed, finite = probed + least, finite + least
    floor = np.maximum(found.floor, 1e-7 * finite.sum(axis=(0, 1))) / max(len(probed), 1)
    depths = np.array([found.depths.get(group.name, 0) for group in space.groups])
    # An fp16 accumulator rounds at every step. TensorRT often picks one, and ONNX Runtime at times.
    steps = np.minimum(depths, 2048) / {"tensorrt": 100, "onnxruntime": 2000}.get(
        space.backend, np.inf
    )
    faulty = np.array([[s in probe.out_of_range for s in SOURCES] for probe in found.groups], bool)
    faulty = faulty.reshape(-1, len(SOURCES))
    vanishes = np.array([g.out_of_range.get("output") == "underflow" for g in found.groups], bool)

    table = np.zeros((len(probed), len(CHOICES), len(_PARTS), len(floor)))
    table[:, :, _PARTS.index("floor")] = floor
    for k, choice in enumerate(CHOICES):
        form = FORMATS[choice]
        coarse = _BF16_VARIANCE if form.result == BF16 else 1.0
        for side in (0, 1):
            narrowed = form.needs_fp16_range(side)
            if form.splits(side):
                table[:, k, _PARTS.index("remainder")] += _REMAINDER * finite[:, side]
            elif narrowed or form.result == BF16 or tf32:
                source = probed if narrowed or form.result == BF16 else finite
                table[space.is_product, k, side] = coarse * source[space.is_product, side]
            table[faulty[:, side] & narrowed, k, side] = np.inf
        if form.result != FP32:
            table[:, k, 2] = coarse * probed[:, 2]
        if form.result == FP16:
            table[faulty[:, 2], k, 2] = np.inf
        elif choice == "compensated_fp16":  # its fp16 terms are 2048 times smaller than the sum
            table[vanishes, k, 2] = np.inf
        if choice == "fp16":
            table[:, k, _PARTS.index("accumulation")] = steps[:, None] * finite[:, 2]
    return table
