"""Opening a run from a request, which is how every command begins."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from autotune.data.convert import convert
from autotune.evaluate.budget_spec import budget_from
from autotune.evaluate.fitting import policy_for, profiles_from, read_policy
from autotune.evaluate.prepare import Purpose, prepare
from autotune.evaluate.problem import Problem
from autotune.evaluate.reference import check_draws
from autotune.evaluate.session import Session
from autotune.ir.load import load_model
from autotune.ir.model import Model
from autotune.ir.tensorrt_operators import unparsed
from autotune.ir.weights import Extent
from autotune.precision.constraints import parse_constraints, parse_precisions
from autotune.quantize.qdq.removal import float_model
from autotune.runtimes.base import RuntimeSettings
from autotune.runtimes.settings import preferring, settings_from
from autotune.spec.budget import Budget
from autotune.spec.errors import InputError
from autotune.spec.files import is_url
from autotune.spec.formats import quantised
from autotune.spec.notices import Caution, Notice
from autotune.spec.policy import Policy, Provenance
from autotune.spec.request import Request
from autotune.spec.summary import Environment

_CACHE = "kernels.cache"


@dataclass(frozen=True)
class Subject:
    """The model and the policy that a request names, loaded and fitted to each other."""

    model: Model | None
    policy: Policy | None = None
    notes: Sequence[Notice] = ()
    """They say how the model has changed since the policy was made."""
    origin: Environment | Provenance | None = None
    """The runtime that `auto` should prefer, since it made the policy or the engine."""


@dataclass(frozen=True)
class Run:
    """A request that is ready to work on: the problem is prepared, and the workers have it."""

    request: Request
    session: Session
    problem: Problem
    policy: Policy | None
    """The request's policy, in the model's own names."""
    inputs: Sequence[Path] = ()
    """The user's files, which no result may replace."""


def load_subject(request: Request, *, retunes: bool = False) -> Subject:
    """Load the request's model and policy.

    A policy that is only the start of a search (`retunes`) need not fit the model exactly.
    """
    assert request.model is not None
    model, search = load_model(request.model), request.search
    policy = None if request.policy is None else read_policy(request.policy)
    quantises = search.quantize or quantised(parse_precisions(search.precisions) or ())
    if quantises or (policy and policy.dequantize):
        model = float_model(model, request.run_reference or request.workload.reference)
    if policy is None:
        return Subject(model)
    policy, notes = policy_for(model, policy, loosely=retunes)
    return Subject(model, policy, notes, None if retunes else policy.tuned_on)


@contextmanager
def open_run(
    request: Request,
    subject: Subject,
    purpose: Purpose,
    pose: Callable[[Session, Budget], Problem] | None = None,
) -> Iterator[Run]:
    """Start the runtime, prepare the problem meanwhile, and hand it to the workers.

    `pose` makes the problem instead, for a caller that must first ask an engine for its shapes.
    """
    model, policy = subject.model, subject.policy
    budget = budget_from(policy, request.budget)
    inputs = input_files(request, model)
    settings = preferring(_settings(request, inputs), subject.origin)
    with Session(
        request.target.backend,
        settings,
        may_simulate=purpose.may_simulate,
        timeout=request.search.timeout,
    ) as session:
        if pose is not None:
            problem = pose(session, budget)
        else:
            assert model is not None
            saved = policy.options.all_profiles if policy else ()
            profiles = profiles_from(model, saved, request.workload)
            problem = prepare(request, model, budget, profiles, purpose, session.scratch)
        if request.search.pin:  # a mistaken pin is reported without waiting for the runtime
            parse_constraints(problem.layers, request.search.pin, None, barriers=True)
        _check_runnable(session, problem)
        jobs = request.search.jobs if purpose.parallel else 1
        session.take(problem, jobs, builds_in_turn=purpose.builds_in_turn)
        session.warn(*subject.notes)
        yield Run(request, session, problem, policy, inputs)


def input_files(request: Request, model: Model | None = None) -> list[Path]:
    """Return the files that the request names, and those of the model's external data."""
    given: list[object] = [
        request.name or request.model,
        request.policy,
        request.budget.task,
        request.budget.labels,
        request.workload.data,
        request.workload.reference,
    ]
    paths = [Path(name) for name in given if isinstance(name, str | os.PathLike)]
    paths += [Path(str(path).rpartition(":")[0]) for path in paths if ".py:" in str(path)]
    stores = (weight.source for weight in model.weights.values()) if model else ()
    paths += {store.path for store in stores if isinstance(store, Extent)}
    return [path.absolute() for path in paths if os.path.exists(path)]  # noqa: PTH110


def _settings(request: Request, inputs: Sequence[Path]) -> RuntimeSettings:
    """Return the runtime's settings. By default, its cache lies beside the study's journal."""
    settings, storage = settings_from(request.target, inputs), request.search.storage
    if settings.cache is None and storage is not None and not is_url(storage):
        return replace(settings, cache=Path(storage).absolute().with_name(_CACHE))
    return settings


def _check_runnable(session: Session, problem: Problem) -> None:
    """Refuse a problem that the runtime cannot run, and warn of what weakens its verdict."""
    if not session.measures and not problem.runs_on_cpu:
        raise InputError("ONNX Runtime cannot run this model, so it cannot be simulated")
    if not session.description.capabilities.int64:
        _check_int32(problem)
    session.warn(*problem.warnings, *check_draws(problem, simulated=not session.measures))
    if not session.measures and problem.model and (operators := unparsed(problem.model)):
        session.warn(Caution.UNPARSED(operators=operators))


def _check_int32(problem: Problem) -> None:
    """Refuse int64 inputs and outputs whose values do not fit the int32 that is bound."""
    for number, index in enumerate(problem.given):
        for name, array in {**problem.samples[index], **problem.expected[index]}.items():
            if array.dtype == np.int64:
                where = f"this TensorRT has no int64, and {name!r} in sample {number} needs it"
                convert(array, np.dtype(np.int32), where)
