"""Summing up one engine: its figures, the verdict in words, and the policy to save."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from decimal import ROUND_CEILING, Context
from pathlib import Path
from typing import Any, Literal

from autotune._version import __version__
from autotune.api.result import PolicyFile, Result
from autotune.errors import BudgetNotMet
from autotune.graph.fingerprint import fingerprint
from autotune.measure.problem import Problem
from autotune.measure.session import Session
from autotune.measure.tasks import CONFIRM_RUNS
from autotune.policy import Policy, Provenance, SavedBudget
from autotune.precision.plan import make_plan
from autotune.report import wording
from autotune.search.finals import Winner
from autotune.search.records import Record, finite
from autotune.search.tuner import OUT_OF_HOPE
from autotune.summary import Binding, Candidate, Engine, Environment, Layer, Status, Summary

Command = Literal["tune", "build", "verify"]


def candidate(problem: Problem, record: Record) -> Candidate:
    used = max(record.shares(problem.checks))
    status: Status = "met" if used <= 1 else "missed"
    if not record.sound:
        status = "failed" if record.failure else "unstable"
    given = make_plan(problem.layers, record.policy).precisions if record.label != "given" else {}
    return Candidate(
        **record.model_dump(
            include={"number", "label", "latency_ms", "spread_ms", "cost", "errors", "reused"}
        ),
        status=status,
        budget_used=finite(used),
        precisions=Counter(given.values()),
        barriers=len(record.policy.barriers),
        message=record.failure or record.unstable or record.fault,
    )


def summarise(
    command: Command,
    problem: Problem,
    environment: Environment,
    record: Record,
    winner: Winner | None,
    *,
    may_pass: bool = True,
    **details: Any,
) -> Summary:
    """`winner` is what confirmation found, whether or not that met the budget."""
    met = may_pass and record.used(problem.checks) <= 1
    engine = None
    if winner is not None and (met or command == "verify"):
        engine = Engine(
            file=winner.built.engine.name,
            sha256=winner.confirmed.sha256,
            bindings=tuple(_in_model(problem, binding) for binding in winner.confirmed.bindings),
            recipe=winner.built.recipe,
        )
    errors = {check.label: record.errors.get(check.label) for check in problem.checks}
    passing = {}
    matches = all(not errors[check.label] for check in problem.checks if check.exact)
    if not met and record.sound and None not in errors.values() and matches:
        passing = {
            check.label: max(check.limit, _round_up(errors[check.label] or 0))
            for check in problem.checks
            if not check.exact
        }
    summary = Summary(
        command=command,
        model=problem.name,
        met=met,
        measured=environment.backend != "simulate",
        backend=environment.backend,
        verdict="",
        metric=problem.budget.metric_name,
        budget={check.label: check.limit for check in problem.checks},
        errors=errors,
        latency_ms=record.latency_ms,
        spread_ms=record.spread_ms,
        ties=record.ties,
        runs=winner.confirmed.findings.runs if winner else {},
        passing_budget=passing,
        winner=candidate(problem, record),
        barriers=record.policy.barriers,
        options=record.policy.options,
        engine=engine,
        data=problem.data,
        environment=environment,
        autotune=__version__,
        **details,
    )
    return summary.model_copy(update={"verdict": _verdict(summary, problem, record)})


def _in_model(problem: Problem, binding: Binding) -> Binding:
    """`binding`, with what it is to the model: a barrier, or a tensor of another type."""
    like = (problem.samples if binding.role == "input" else problem.expected)[0].get(binding.name)
    if like is None:
        return binding.model_copy(update={"role": "barrier"})
    if (like.dtype.name, binding.dtype) == ("int64", "int32"):
        return binding.model_copy(update={"model_dtype": "int64"})
    return binding


def conclude(
    command: Command,
    session: Session,
    problem: Problem,
    record: Record,
    winner: Winner | None,
    inputs: Sequence[Path],
    saved: Policy | None = None,
    source: PolicyFile | None = None,
    **details: Any,
) -> Result:
    """Return the result of `tune` or `build`, or raise BudgetNotMet with it.

    `saved` is the policy that a build was given, and `source` its file.
    """
    if winner is not None:
        note_confirmation(session, winner)
    if "layers" not in details:
        details["layers"] = plain_layers(problem, record.policy)
    summary = summarise(
        command,
        problem,
        session.description.environment,
        record,
        winner,
        plugins=tuple(map(str, session.settings.plugins)),
        seconds=round(session.seconds, 1),
        warnings=tuple(session.warnings),
        **details,
    )
    folder = winner.built.engine.parent if winner and summary.met else None
    policy = _policy_to_save(summary, problem, record.policy)
    if saved is not None:
        policy = _with_origin(policy, saved)
    result = Result(summary, policy, folder, inputs, source)
    if not summary.met:
        raise BudgetNotMet(result)
    return result


def note_confirmation(session: Session, winner: Winner) -> None:
    session.warn(*winner.built.warnings, *winner.confirmed.warnings)
    runs = winner.confirmed.findings.runs
    if session.measures and winner.record.sound and min(runs.values()) < CONFIRM_RUNS:
        why = "in the time allowed" if runs["replays"] else "as no CUDA graph could be captured"
        session.warn(
            f"confirmation checked {runs['plain']} plain runs and {runs['replays']} graph "
            f"replays, not {CONFIRM_RUNS} of each, {why}"
        )


def plain_layers(problem: Problem, policy: Policy) -> list[Layer]:
    layers = problem.layers
    return [
        Layer(
            name=name,
            operator=layers.by_name[name].node.op_type,
            precision=precision,
            reason=None if precision == "fp16" else "set by the policy",
        )
        for name, precision in make_plan(layers, policy).precisions.items()
    ]


def _policy_to_save(summary: Summary, problem: Problem, policy: Policy) -> Policy:
    budget, where = problem.budget, summary.environment
    update = {
        "budget": SavedBudget.model_validate(
            {"max_err": budget.limits, "metric": budget.metric_name, "tie_tol": budget.tie_tol}
        ),
        "model": fingerprint(problem.layers.model, policy),
        "tuned_on": Provenance(
            backend=where.backend,
            runtime=f"{where.runtime} {where.version}",
            gpu=where.gpu,
            data=problem.data.kind,
            latency_ms=summary.latency_ms and float(f"{summary.latency_ms:.3g}"),
            errors={label: e and _round_up(e) for label, e in summary.errors.items()},
        ),
    }
    return policy.model_copy(update=update)


def _with_origin(policy: Policy, saved: Policy) -> Policy:
    """A build tunes nothing, so the record of the tuning stays. Its own is result.json."""
    update: dict[str, object] = {"schema_url": saved.schema_url}
    if saved.tuned_on is not None:
        update["tuned_on"] = saved.tuned_on
    if saved.model is not None and policy.model is not None:
        update["model"] = policy.model.model_copy(update={"weights": saved.model.weights})
    return policy.model_copy(update=update)


def _verdict(summary: Summary, problem: Problem, record: Record) -> str:
    check = max(
        zip(record.shares(problem.checks), problem.checks, strict=True), key=lambda p: p[0]
    )[1]
    error = summary.errors[check.label]
    how = "" if summary.measured else " in simulation"
    how += " on random inputs" if summary.data.kind == "random" else ""
    figure = f"{summary.metric} error {error or 0:.3g} on {check.label}, against {check.limit:g}"
    if summary.met:
        figure = "every value matches" if check.exact else figure
        speed = "" if summary.latency_ms is None else f", at {summary.latency_ms:.3f} ms"
        sentences = [f"Budget met{how}: {figure}{speed}."]
        if not summary.measured and summary.command != "verify":
            data = " --data SAMPLES" if summary.data.kind == "real" else ""
            sentences.append(
                f"No engine was built. {wording.FINISH}"
                f"autotune {wording.shell_word(summary.model)} --from-policy policy.json{data}"
            )
        return " ".join(sentences)

    if not record.sound:
        figure = f"it is unstable: {record.unstable}" if record.unstable else str(record.failure)
    elif error is None or check.exact:
        figure = record.fault or figure
    subject = f" The closest candidate ({record.label}):" if summary.command == "tune" else ""
    sentences = [f"Budget not met{how}{'.' if subject else ':'}{subject} {figure}."]
    if record.tie_gap:
        sentences.append(
            f"Where picks differ, the reference's scores are up to {record.tie_gap:.2g} apart; if "
            f"that is a tie for you, add --tie-tol {_round_up(record.tie_gap):g}."
        )
    for label, floor in summary.noise_floor.items():
        if summary.budget[label] < floor:
            sentences.append(
                f"The budget on {label} is tighter than fp32's own rounding noise for this model: "
                f"its noise floor is about {floor:.2g}."
            )
            break
    if summary.stopped and summary.stopped != OUT_OF_HOPE:
        sentences.append(f"The search stopped because {summary.stopped}.")
    return " ".join(sentences)


def _round_up(value: float) -> float:
    """To two digits."""
    if not value or not math.isfinite(value):
        return value
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(repr(value)))
