"""Choosing the canonical form that a search works on, and giving it up where it measures worse."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from autotune.cpu.survey import survey
from autotune.evaluate.problem import Problem
from autotune.evaluate.rewrite_check import RewriteCheck
from autotune.evaluate.session import Session
from autotune.ir.model import Model
from autotune.precision.constraints import Constraints
from autotune.rewrites import Rewrite, Stage, rewrites_of
from autotune.rewrites.canonical import canonical_model
from autotune.search.assessment import Assessment
from autotune.search.space import Stock
from autotune.search.study import Study
from autotune.spec.formats import quantised
from autotune.spec.notices import Progress

log = logging.getLogger(__name__)

_CLEARLY_SLOWER = 1.03
_CLEARLY_MORE_ACCURATE, _CLEARLY_LESS_ACCURATE = 0.8, 2.0  # times the RMS error
_FAILURES_TO_GIVE_UP = 2


def adopt_canonical_form(session: Session, study: Study, constraints: Constraints) -> None:
    """Make the session's problem one of the canonical form, if any rewrite applies to it.

    A model that the CPU cannot run is left as it is, since no rewrite of it could be checked. So
    is one that is to be quantised: calibration describes the exported layers.
    """
    problem, runtime = session.problem, session.description.capabilities.runtime
    if not problem.runs_on_cpu or constraints.quantised or quantised(constraints.pins.values()):
        return
    rewrites = [rewrite for rewrite in rewrites_of(Stage.CANONICAL) if rewrite.suits(runtime)]
    # What a rewrite takes from the samples varies in its last bits from one CPU to the next, so
    # the study keeps it, and every process that shares the study writes the same policies.
    fitted = study.recall("rewrites") or {}
    settings, model = _rewritten(problem, rewrites, fitted, constraints.pins, lambda _: True)
    if not settings:
        return
    check = RewriteCheck(problem)
    if not check.passes(model):
        settings, model = _rewritten(problem, rewrites, fitted, constraints.pins, check.passes)
    if settings:
        log.info(Progress.REWRITING(rewrites=", ".join(settings)))
        study.keep("rewrites", {**fitted, **settings})
        session.share(_with_rewrites(problem, settings))


def measures_worse(assessment: Assessment) -> bool:
    """Return whether the trials show the canonical form to be worse than the exported graph.

    It is if, with every layer in fp16, it fails, is far less accurate, or is slower and no more
    accurate. It also is if only the exported graph builds.
    """
    setup, modelled = assessment.setup, assessment.modelled
    exported = [tried for tried in assessment.trials if tried.stock and tried.trial.sound]
    if not setup.problem.rewrites or not exported:
        return False
    stock = next((tried.trial for tried in exported if tried.stock is Stock.FP16), None)
    twin = next((tried.trial for tried in modelled if setup.is_canonical_fp16(tried)), None)
    if stock is None or twin is None:
        failures = [tried.trial.failure for tried in modelled]
        return len(failures) >= _FAILURES_TO_GIVE_UP and all(failures)
    if not twin.sound:
        return True
    before, after = (np.array(trial.rms_errors(setup.problem.checks)) for trial in (stock, twin))
    before, after = before[setup.problem.smooth], after[setup.problem.smooth]
    slower = (twin.cost or 0) > _CLEARLY_SLOWER * (stock.cost or 0)
    more_accurate = (after < _CLEARLY_MORE_ACCURATE * before).any()
    return not more_accurate and bool(slower or (after > _CLEARLY_LESS_ACCURATE * before).any())


def _rewritten(
    problem: Problem,
    rewrites: list[Rewrite],
    fitted: Mapping[str, Any],
    pinned: Collection[str],
    is_right: Callable[[Model], bool],
) -> tuple[dict[str, Any], Model]:
    """Apply in turn each rewrite that applies and is right, and return their settings too."""
    layers = problem.layers.original
    model, chosen = layers.model, dict[str, Any]()
    for rewrite in rewrites:
        settings = fitted.get(rewrite.name) or rewrite.settings_for(
            model, [problem.workload.timed_sample]
        )
        result = (
            canonical_model(layers, chosen | {rewrite.name: settings})[0] if settings else model
        )
        if result is not model and _spares(model, result, pinned) and is_right(result):
            model, chosen[rewrite.name] = result, settings
    return chosen, model


def _spares(before: Model, after: Model, pinned: Collection[str]) -> bool:
    """Return whether each pinned node is still there whole, so that its pin means what it did."""
    old, new = ({node.name: node.op_type for node in model.nodes()} for model in (before, after))
    parts = {name.rpartition("/")[0] for name in new.keys() - old.keys()}
    return all(new.get(name) == old[name] and name not in parts for name in pinned)


def _with_rewrites(problem: Problem, settings: Mapping[str, Any]) -> Problem:
    """Return the problem of the canonical form. Its ranges at other scales cover both forms."""
    problem, scales = replace(problem, rewrites=settings), []
    for scale in problem.scales:
        ranges = dict(scale.ranges)
        for name, size in survey(problem.layers, scale.samples)[1].items():
            ranges[name] = max(size, ranges.get(name, 0.0))
        scales.append(replace(scale, ranges=ranges))
    return replace(problem, scales=scales) if scales else problem
