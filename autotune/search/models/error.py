"""Predicting whether a policy will be accepted: the prior's variances, rescaled by real builds.

The RMS error is modelled, because it is steady. The level of it at which a check starts to miss is
then estimated from the trials, so the model serves any metric. The residual is a Gaussian process,
since policies that round the same tensors err alike on the same samples.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.evaluate.problem import Problem
from autotune.probes.result import SOURCES
from autotune.search.history import Trial
from autotune.search.models.cost import Costs
from autotune.search.models.prior import PARTS, ErrorPrior, Tf32
from autotune.search.models.regression import Factors, Observation, fit, multipliers, tally, totals
from autotune.search.space import Point, as_array
from autotune.spec.tensors import Array

SHARED_RESIDUAL = 0.8  # of its variance

_MOST_CHECKS = 6  # the hardest ones are modelled
_RMS_NOISE = 0.12
_LEAST_SCATTER, _USUAL_SCATTER, _UNKNOWN_SCATTER = 0.1, 0.15, 0.6
_UNINFORMATIVE = 1e18  # as the variance of an observation
_GRID = 201


@dataclass(frozen=True)
class _Threshold:
    """A posterior, on a grid, over the log RMS at which a check starts to miss."""

    grid: Array
    probabilities: Array
    scatter: float
    """The standard deviation of a trial's log error, given its RMS."""
    distance: Array
    """By trial, how far above the threshold its error puts it, if it is `graded`."""
    graded: Array


class ErrorModel:
    """This is fitted to `trials`, each with its utilisation by check. Up to 1 is accepted.

    A term of the regression is one part of the variance of one class of groups in one format.
    """

    def __init__(
        self,
        problem: Problem,
        prior: ErrorPrior,
        costs: Costs,
        tf32: Tf32,
        trials: Sequence[tuple[Point, Trial, Array]],
    ) -> None:
        self._prior, formats = prior, prior.in_range.shape[1]
        self._rows, self._size = costs.classes * formats, len(costs.kinds) * formats
        trials = [tried for tried in trials if np.isfinite(prior.rms(tried[0], True)).all()]
        utilisations = np.array([utilisation for *_, utilisation in trials]).reshape(
            -1, len(problem.checks)
        )
        self._checks = np.argsort(-np.minimum(utilisations, 1e6).sum(axis=0))[
            :_MOST_CHECKS
        ].tolist()
        parts = {on: prior.variances[tf32.applies(on)][..., self._checks] for on in (False, True)}
        finite = {on: np.nan_to_num(variances, posinf=0) for on, variances in parts.items()}
        emphasis = prior.emphasis[:, None, None, self._checks]
        self._weighted = {on: variances * emphasis for on, variances in finite.items()}
        factors, smooth = Factors(), problem.smooth
        self._table = _factor_table(factors, costs, formats, prior.probed)

        observations = []
        noise = 2 * _RMS_NOISE * math.sqrt(len(self._checks))
        for point, trial, _ in trials:
            amounts = self._amounts(as_array([point]), finite[point.options.tf32])[0]
            for column, c in enumerate(self._checks):
                rms = trial.rms[problem.checks[c].label]
                if smooth[c] and rms and amounts[:, column].any():
                    own = np.full((len(self._table), 1), factors(("check", c), 0.3))
                    table = np.hstack([self._table, own])
                    observations.append(Observation(amounts[:, column], table, rms**2, noise))
        self._posterior = fit(factors, observations)

        scales = multipliers(self._posterior.mean[None], self._table)[0]
        self._tried = [(as_array([p]), self._weighted[p.options.tf32]) for p, *_ in trials]
        rows = [self._amounts(*tried) for tried in self._tried]
        self._seen = np.reshape(rows, (-1, len(self._table), len(self._checks)))
        levels = 0.5 * np.log(scales @ self._seen + 1e-300)
        powers = [check.metric.power for check in problem.checks]
        self._thresholds = [
            _threshold(levels[:, column], utilisations[:, c], bool(smooth[c]), powers[c])
            for column, c in enumerate(self._checks)
        ]

    def sample(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return the posterior's mean and `count` draws: scales by term, thresholds by check."""
        scales = multipliers(self._posterior.sample(count, rng), self._table)
        thresholds = [
            [
                threshold.grid @ threshold.probabilities,
                *rng.choice(threshold.grid, count, p=threshold.probabilities),
            ]
            for threshold in self._thresholds
        ]
        return scales, np.array(thresholds).T

    def excess(
        self, choices: Array, tf32: bool, draws: tuple[Array, Array], rng: np.random.Generator
    ) -> Array:
        """Return, by candidate and draw, the log of the worst check's utilisation."""
        (scales, thresholds), amounts = draws, self._amounts(choices, self._weighted[tf32])
        worst = np.full((len(choices), len(scales)), -np.inf)
        for column, threshold in enumerate(self._thresholds):
            level = 0.5 * np.log(totals(amounts[..., column], scales)) - thresholds[:, column]
            seen = 0.5 * np.log(totals(self._seen[..., column], scales)) - thresholds[:, column]
            weights, explained = self._kriging(choices, tf32, column)
            residual = rng.normal(
                0, threshold.scatter * np.sqrt(1 - explained[:, None]), worst.shape
            )
            residual[:, 0] = 0
            worst = np.maximum(
                worst, level + residual + weights @ (threshold.distance[:, None] - seen)
            )
        in_range = self._prior.in_range[np.arange(choices.shape[1]), choices].all(axis=1)
        return np.where(np.asarray(in_range)[:, None], worst, np.inf)

    def terms(self, tf32: bool, draws: tuple[Array, Array]) -> Array:
        """Return, by group and format, the share of the allowed variance that it may take."""
        rows = self._rows[:, None] + np.arange(self._prior.in_range.shape[1])
        scales = draws[0][0].reshape(self._size, len(PARTS))[rows]
        variances = np.einsum("gkpc,gkp->gkc", self._weighted[tf32], scales)
        return np.asarray(variances @ np.exp(np.clip(-2 * draws[1][0], -600, 600)))

    def _kriging(self, choices: Array, tf32: bool, column: int) -> tuple[Array, Array]:
        """Return, by candidate, the weights of the trials' residuals and the share they explain."""
        new = _roundings(choices, self._weighted[tf32], column)
        old = np.reshape([_roundings(*tried, column) for tried in self._tried], (-1, new.shape[1]))
        shared = new @ old.T
        noise = np.where(self._thresholds[column].graded, 1 - SHARED_RESIDUAL, _UNINFORMATIVE)
        weights = np.linalg.solve(old @ old.T + np.diag(noise), shared.T).T
        return weights, (weights * shared).sum(axis=1)

    def _amounts(self, choices: Array, variances: Array) -> Array:
        """Return the prior variance by candidate, term and check."""
        groups = np.arange(choices.shape[1])
        amounts = np.empty((len(choices), self._size, *variances.shape[2:]))
        for part, column in np.ndindex(*variances.shape[2:]):
            chosen = variances[groups, choices, part, column]
            amounts[..., part, column] = tally(self._rows + choices, chosen, self._size)
        return amounts.reshape(len(choices), -1, len(self._checks))


def _roundings(choices: Array, variances: Array, column: int) -> Array:
    """Return, by candidate, vectors whose products are the covariances of their residuals."""
    by_format = variances[..., column].sum(axis=2)
    chosen = (by_format * np.eye(by_format.shape[1])[choices]).reshape(len(choices), -1)
    return np.asarray(
        np.sqrt(SHARED_RESIDUAL * chosen / (chosen.sum(axis=1, keepdims=True) + 1e-300))
    )


def _factor_table(factors: Factors, costs: Costs, formats: int, probed: bool) -> Array:
    """Return each term's factors, from the most widely shared to its class's own."""
    rows = [
        [
            factors("overall", 0.7 if probed else 4.0),
            factors((kind, part), 0.5 if part in SOURCES else 1.5),
            factors((kind, choice, part), 0.3),
            factors((klass, part), 0.4 if probed else 1.0),
        ]
        for klass, kind in enumerate(costs.kinds)
        for choice in range(formats)
        for part in PARTS
    ]
    return np.array(rows, np.intp).reshape(-1, 4)


def _threshold(levels: Array, utilisations: Array, smooth: bool, power: float | None) -> _Threshold:
    """Return the posterior of one check's threshold.

    A trial whose error moves by degrees observes the threshold. Any other only bounds it.
    """
    graded = smooth & (utilisations > 0) & np.isfinite(utilisations)
    distance = np.log(np.where(graded, utilisations, 1.0))
    if power is None and np.ptp(levels[graded].tolist() or 0) > 1:
        power = np.clip(np.polyfit(levels[graded], distance[graded], 1)[0], 0.25, 4)
    distance /= power or 1
    implied = levels - distance
    doubt = 1 + np.abs(distance)  # a trial far from the budget says less about it
    if graded.any():
        weights = graded / doubt**2
        centre = implied @ weights / weights.sum()
        squares = (implied - centre) ** 2 @ weights + _USUAL_SCATTER**2
        scatter = max(math.sqrt(squares / (weights.sum() + 1)), _LEAST_SCATTER)
        grid = centre + np.linspace(-2, 2, _GRID)
    else:
        known = levels[levels > -300].tolist() or [0.0]
        scatter, grid = _UNKNOWN_SCATTER, np.linspace(min(known) - 3, max(known) + 3, _GRID)
    gaps = (grid[:, None] - levels) * np.where(utilisations <= 1, 1, -1)
    censored = -np.logaddexp(0, -1.7 * gaps / scatter)  # the logistic form of a normal's tail
    observed = -0.5 * ((grid[:, None] - implied) / (scatter * doubt)) ** 2
    log_likelihood = np.where(graded, observed, censored).sum(axis=1)
    likelihood = np.exp(log_likelihood - log_likelihood.max())
    return _Threshold(grid, likelihood / likelihood.sum(), scatter, distance, graded)
