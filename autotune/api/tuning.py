"""`autotune.tune`."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from autotune.api.account import account
from autotune.api.arguments import (
    PathLike,
    PolicySource,
    budget_from,
    buildable,
    check_data_given,
    check_positive,
    input_files,
    policy_for,
    profile_from,
    settings_from,
)
from autotune.api.result import Result
from autotune.api.verdict import conclude
from autotune.budget import MaxErr, Metric
from autotune.data import Data, Shapes
from autotune.errors import BackendError, InputError, some
from autotune.graph.load import ModelSource, load_model
from autotune.measure.prepare import prepare
from autotune.measure.session import Session
from autotune.search.constraints import Pins, parse_constraints
from autotune.search.finals import Finals
from autotune.search.identity import study_identity
from autotune.search.records import Record
from autotune.search.storage import is_url
from autotune.search.study import Study
from autotune.search.tuner import Effort, Tuner


def tune(
    model: ModelSource,
    max_err: MaxErr | None = None,
    *,
    data: Data | None = None,
    reference: Data | None = None,
    metric: Metric | None = None,
    tie_tol: float | None = None,
    margin: float | None = None,
    shapes: Shapes | None = None,
    min_shapes: Shapes | None = None,
    opt_shapes: Shapes | None = None,
    max_shapes: Shapes | None = None,
    pin: Pins | None = None,
    precisions: str | Iterable[str] | None = None,
    barriers: bool = True,
    from_policy: PolicySource | None = None,
    backend: str = "auto",
    trials: int = 40,
    timeout: float | None = None,
    build_timeout: float | None = None,
    seed: int = 0,
    jobs: int | None = None,
    device: int = 0,
    workspace: int | str | None = None,
    plugins: PathLike | Iterable[PathLike] = (),
    timing_cache: PathLike | None = None,
    storage: PathLike | None = None,
    study: str = "autotune",
) -> Result:
    """Search for the fastest policy within `max_err`, and confirm its engine.

    Each argument is the command's option of the same name. `max_err` may be a mapping from output
    or slice to limit, `data` any iterable of samples, and `metric` a function of (found, expected)
    that returns an error. Without `storage` the study is kept in memory and cannot be resumed.

    Raises BudgetNotMet, InputError or BackendError.
    """
    check_positive(trials=trials, timeout=timeout, build_timeout=build_timeout, jobs=jobs)
    if margin is not None and not 0 <= margin < 1:
        raise InputError(f"--margin is a share of the budget from 0 up to 1, not {margin}")
    loaded = load_model(model)
    start, notes = (None, []) if from_policy is None else policy_for(loaded, from_policy)
    budget = budget_from(start, max_err, metric, tie_tol)
    check_data_given(start, data)
    profile = profile_from(loaded, start, shapes, min_shapes, opt_shapes, max_shapes)
    inputs = input_files(loaded, model, data, reference, from_policy)
    settings = settings_from(device, plugins, workspace, timing_cache, inputs)
    if timing_cache is None and storage is not None and not is_url(storage):
        settings = replace(settings, cache=Path(storage).absolute().with_name("kernels.cache"))

    with Session(backend, settings, may_simulate=True, timeout=timeout) as session:
        problem = prepare(
            model,
            loaded,
            budget,
            data=data,
            reference=reference,
            profile=profile,
            seed=seed,
            hold_out=True,
        )
        constraints = parse_constraints(problem.layers, pin, precisions, barriers)
        session.take(problem, jobs)
        session.warn(*notes)
        can = session.description.capabilities
        if lacking := {*constraints.pins.values(), *(constraints.precisions or ())} - {
            *can.formats
        }:
            raise BackendError(f"this runtime and GPU have no {some(sorted(lacking))}")
        if start is not None:
            if missing := can.missing(start):
                session.warn(f"the policy is adapted to do without {some(missing, 12)}")
            start = buildable(can.adapt(start), problem)
        limits = f"{settings.workspace} {build_timeout}"
        identity = study_identity(session, problem)
        with (
            session.graceful_signals(),
            closing(Study(storage, study, identity, problem.checks, limits)) as kept,
        ):
            session.warn(*kept.notes)
            effort = Effort(trials, seed, margin, build_timeout, start)
            tuner = Tuner(session, problem, kept, constraints, effort)
            tuner.begin()
            return _finish(Finals(tuner), inputs)


def _finish(finals: Finals, inputs: list[Path]) -> Result:
    tuner, session = finals.tuner, finals.session
    problem, beliefs = tuner.problem, tuner.beliefs
    winner = finals.run()
    if winner is None:
        record, winner = finals.closest()
        details = account(finals, record)
        return conclude("tune", session, problem, record, winner, inputs, may_pass=False, **details)
    _warn_of_a_thin_margin(tuner, winner.record)
    for label, floor in beliefs.sensitivity.noise_floor.items():
        if next(check.limit for check in problem.checks if check.label == label) < floor:
            session.warn(
                f"the budget on {label} is tighter than fp32's own rounding noise for this model "
                f"(noise floor about {floor:.2g}), so another build may well miss it"
            )
    details = account(finals, winner.record)
    return conclude("tune", session, problem, winner.record, winner, inputs, **details)


def _warn_of_a_thin_margin(tuner: Tuner, confirmed: Record) -> None:
    margin, checks = tuner.beliefs.margin, tuner.problem.checks
    trial = tuner.trials.record_of(confirmed.policy) or confirmed
    used = confirmed.used(checks)
    if margin.is_thin_for_its_tail(trial):
        tuner.session.warn(
            f"the winner uses {used:.0%} of the budget, and this model's largest error rests on a "
            "few values, so other inputs may well exceed it; a steadier --metric or a larger "
            "--margin makes that less likely"
        )
    elif used > 0.9 or not margin.is_met(trial):
        tuner.session.warn(
            f"the winner uses {used:.0%} of the budget, which leaves little for other data"
        )
