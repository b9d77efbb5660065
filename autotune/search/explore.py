"""Letting Optuna's TPE suggest changes near the best policy, where the models may be blind."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution

from autotune.budget import Check
from autotune.search.records import Record
from autotune.search.space import Point, as_array
from autotune.search.storage import quiet_optuna
from autotune.tensors import Array

_MOST_GROUPS = 8
_SUGGESTIONS = 3


def tpe_neighbours(
    trials: Sequence[tuple[Point, Record]],
    best: Array,
    allowed: Array,
    checks: Sequence[Check],
    rng: np.random.Generator,
) -> Array:
    """TPE decides a few of the groups on which the trials disagree. The rest stay as in `best`."""
    built = as_array([point for point, _ in trials])
    disputed = (built != best).mean(axis=0) * (allowed.sum(axis=1) > 1) * rng.random(len(best))
    groups = [int(g) for g in np.argsort(-disputed)[:_MOST_GROUPS] if disputed[g] > 0]
    space: dict[str, BaseDistribution] = {
        str(g): CategoricalDistribution(np.flatnonzero(allowed[g]).tolist()) for g in groups
    }
    sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=int(rng.integers(2**31)))
    rows = np.tile(best, (_SUGGESTIONS, 1))
    with quiet_optuna():
        study = optuna.create_study(sampler=sampler)
        for choices, (_, record) in zip(built, trials, strict=True):
            if allowed[groups, choices[groups]].all():
                trial = optuna.trial.create_trial(
                    params={str(g): int(choices[g]) for g in groups},
                    distributions=space,
                    value=record.cost,
                    constraints={"error": record.used(checks) - 1},
                )
                study.add_trial(trial)
        for row in rows:
            for name, choice in study.ask(space).params.items():
                row[int(name)] = choice
    return rows
