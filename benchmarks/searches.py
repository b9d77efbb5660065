"""Compare the search with plain TPE at equal builds, and with trying every policy.

    python benchmarks/searches.py MODEL SAMPLES BUDGET [BUDGET ...] [--backend B] [--exhaustive]

All three choose from the same space, with no margin. A figure is the time of the best candidate
within the budget, relative to fp16; with the default back end it comes from the cost model.
"""

from __future__ import annotations

import argparse
import itertools
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import optuna

from autotune.backends.base import Settings
from autotune.budget import Budget
from autotune.graph.load import load_model
from autotune.measure import tasks
from autotune.measure.prepare import prepare
from autotune.measure.session import Session
from autotune.policy import Policy
from autotune.search.constraints import parse_constraints
from autotune.search.identity import study_identity
from autotune.search.records import Record
from autotune.search.space import Point
from autotune.search.study import Study
from autotune.search.tuner import Effort, Tuner


@contextmanager
def opened(
    model: Path,
    data: Path,
    max_err: float,
    builds: int,
    backend: str = "simulate",
    jobs: int | None = None,
    precisions: str | None = None,
) -> Iterator[Tuner]:
    """A tuner with an empty study, after its probes."""
    with Session(backend, Settings()) as session:
        budget = Budget.parse(max_err)
        problem = prepare(model, load_model(model), budget, data=data, reference=None, profile={})
        session.take(problem, jobs)
        identity = study_identity(session, problem)
        with closing(Study(None, "benchmark", identity, problem.checks, "")) as study:
            constraints = parse_constraints(problem.layers, None, precisions, True)
            tuner = Tuner(session, problem, study, constraints, Effort(builds, 0, 0, None, None))
            tuner.begin()
            yield tuner


def best(tuner: Tuner) -> float:
    passing = (r for r in tuner.trials.records if r.used(tuner.problem.checks) <= 1)
    return min((record.cost or 0 for record in passing), default=math.inf)


def plain_tpe(tuner: Tuner) -> None:
    """Optuna's defaults, with the budget as a constraint. It too starts from fp16 and fp32."""
    space, trials = tuner.space, tuner.trials
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=tuner.effort.seed))
    for _, point in space.seeds()[:2]:
        switches = {
            str(each): all(getattr(point.options, name) == value for name, value in each.items())
            for each in space.alternatives
        }
        choices = {str(g): choice for g, choice in enumerate(point.choices)}
        study.enqueue_trial({**choices, **switches, "tf32": point.options.tf32})

    def suggest(trial: optuna.Trial) -> Policy:
        choices = tuple(
            trial.suggest_categorical(str(g), np.flatnonzero(row).tolist())
            for g, row in enumerate(space.allowed)
        )
        options = {"tf32": trial.suggest_categorical("tf32", [False, True])}
        for each in space.alternatives:
            options.update(each if trial.suggest_categorical(str(each), [False, True]) else {})
        return space.policy(Point(choices, space.base.model_copy(update=options)))

    asked: list[tuple[optuna.Trial, Policy]] = []
    while True:
        more = trials.left > 0 and len(study.trials) < 20 * trials.most  # it repeats itself
        if more and tuner.session.pool.has_room:
            trial = study.ask()
            asked.append((trial, suggest(trial)))
            trials.start("TPE", asked[-1][1])
        elif more or asked:
            trials.poll()
        else:
            return
        for trial, policy in list(asked):
            if (record := trials.record_of(policy)) is not None:
                asked.remove((trial, policy))
                trial.set_constraint("error", min(record.used(tuner.problem.checks), 1e9) - 1)
                study.tell(trial, record.cost or 1e9)


def exhaustive(tuner: Tuner) -> float:
    """In simulation times are known beforehand, so the first to pass, by time, is the best."""
    space, time = tuner.space, tuner.beliefs.times.modelled
    points = [
        Point(choices, space.base.model_copy(update={"tf32": tf32}))
        for choices in itertools.product(*(np.flatnonzero(row).tolist() for row in space.allowed))
        for tf32 in (False, True)
    ]
    for point in sorted(points, key=time):
        record = Record(label="every", policy=space.policy(point))
        measured = tuner.session.run(tasks.measure, record.policy, tuner.trials.folder("every"))
        if record.with_findings(measured.findings).used(tuner.problem.checks) <= 1:
            return time(point)
    return math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("samples", type=Path)
    parser.add_argument("budgets", type=float, nargs="+")
    parser.add_argument("--backend", default="simulate")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--exhaustive", action="store_true", help="for small models, simulated")
    given = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for budget in given.budgets:
        problem = given.model, given.samples, budget
        with opened(*problem, 40, given.backend, given.jobs) as tuner:
            tuner.search()
            builds = tuner.trials.count
            line = f"{budget:g}: {builds} builds, autotune {best(tuner):.3f}"
            optimum = f", exhaustive {exhaustive(tuner):.3f}" if given.exhaustive else ""
        with opened(*problem, builds, given.backend, given.jobs) as tuner:
            plain_tpe(tuner)
            line += f", plain TPE {best(tuner):.3f}"
        print(line + optimum, flush=True)


if __name__ == "__main__":
    main()
