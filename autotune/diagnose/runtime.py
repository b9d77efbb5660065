"""The runtime stage: an engine that errs far more than its precision explains."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from autotune.diagnose import inner_tensors, shrinking
from autotune.diagnose.case import Case, Suspect
from autotune.ir.random_operators import random_nodes
from autotune.ir.regions import NORMS
from autotune.ir.weights import limits
from autotune.spec.errors import BackendError, DiskError
from autotune.spec.explanation import Clue, Diagnosis, Finding, Remedy
from autotune.spec.formats import FP16
from autotune.spec.notices import Notice
from autotune.spec.trace import Repro, Trace

log = logging.getLogger(__name__)


def runtime_diagnosis(
    case: Case, suspect: Suspect, repeated: Suspect | None, cures: Sequence[Finding]
) -> Diagnosis:
    """Return what is known of the fault.

    `repeated` is a build of ours that has the fault too, so that we can look inside it. `cures` are
    the layers that a bisection has found.
    """
    avoid = str(Remedy.AVOID_THE_FAULT())
    if unstable := suspect.measurement.unstable:
        diagnosis = Diagnosis(stage="runtime", cause="unstable", advice=avoid)
        return diagnosis.after(Clue.VARIES(how=unstable))
    diagnosis = Diagnosis(stage="runtime", cause="fusion" if cures else "unknown", advice=avoid)
    clues = [Clue.BEYOND_ROUNDING()]
    if repeated is None:
        diagnosis.advice = str(Remedy.CHECK_THE_ENGINE())
        return diagnosis.after(*clues)
    if suspect.is_given and repeated.policy.options.fp16_flag:
        clues.append(Clue.FLAG_REPEATS_IT())
    if not case.problem.runs_on_cpu or random_nodes(case.layers.model):
        return diagnosis.after(*clues)

    trace: Trace | None = _look(case, repeated, inner_tensors.trace, repeated.built)
    if trace is not None and (trace.cured_by_looking or trace.departures):
        diagnosis.cause = "fusion" if trace.cured_by_looking else "kernel"
    diagnosis.trace = trace
    clues += _clues_in(case, trace) if trace else []
    if (save := case.question.save_repro) is not None:
        repro: Repro | None = _look(case, repeated, shrinking.shrink, trace)
        if repro is not None:
            diagnosis.repro = str(save(repro))
            clues.append(Clue.REPRO_SAVED(nodes=len(repro.operators), folder=diagnosis.repro))
    return diagnosis.after(*clues)


def _look(case: Case, suspect: Suspect, work: Callable[..., Any], evidence: object) -> Any:
    """Have a worker do `work` on the worst sample, and return None if the runtime fails in it."""
    log.info(Clue.LOOKING_INSIDE())
    session, where = case.session, suspect.measurement.where
    index = 0 if where is None or where.sample is None else case.problem.given[where.sample]
    try:
        return session.run(work, suspect.policy, evidence, index, session.folder("inside"))
    except DiskError:
        raise
    except BackendError as error:
        session.warn(Clue.CANNOT_LOOK(cause=error))
        return None


def _clues_in(case: Case, trace: Trace) -> Iterator[Notice]:
    if trace.cured_by_looking:
        yield Clue.CURED_BY_LOOKING()
    elif not trace.departures:
        yield Clue.NO_DEPARTURE(tensors=len(trace.by_depth))
    if trace.departures:
        first, *others = trace.departures
        clue = Clue.FIRST_INVALID if first.error is None else Clue.FIRST_DEPARTURE
        yield clue(**first.model_dump())
        if first.unseen:
            yield Clue.OR_UNSEEN(layers=first.unseen)
        elif size := _too_large_to_square(case, first.layer):
            yield Clue.SQUARE_OVERFLOWS(size=size)
        if later := [inner.layer for inner in others if not inner.unseen]:
            yield Clue.MORE_DEPARTURES(layers=later)
        if stretches := len(others) - len(later):
            yield Clue.MORE_STRETCHES(stretches=stretches)


def _too_large_to_square(case: Case, name: str) -> float | None:
    """Return the size of an fp16 normalisation's input, if its square is beyond fp16's range."""
    layer = case.layers.by_name.get(name)
    if layer is None or layer.node.op_type not in NORMS or case.precisions.get(name) != "fp16":
        return None
    size = case.sensitivity.ranges.get(layer.node.input[0], 0.0)
    return size if size > math.sqrt(limits(FP16)[1]) else None
