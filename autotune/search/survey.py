"""Making a search's set-up, by probing and calibrating the model unless the study has done so."""

from __future__ import annotations

from autotune.evaluate.session import Session
from autotune.precision.constraints import (
    Constraints,
    first_groups,
)
from autotune.probes.probes import Prober
from autotune.probes.result import Sensitivity
from autotune.quantize.calibration.calibrator import Stopped, calibrate
from autotune.quantize.calibration.result import Calibrated
from autotune.quantize.calibration.targets import (
    LayersByFormat,
    quantisable_in_search,
    quantised_in_policy,
    with_calibration,
)
from autotune.search.setup import Setup
from autotune.search.space import Space
from autotune.search.study import Study
from autotune.spec.notices import Caution
from autotune.spec.policy import Policy, digest

_PROBE_SHARE, _CALIBRATION_SHARE = 0.3, 0.5  # of the time limit
_FALLBACKS = {"weakly_typed", "multiply_windows"}
"""The options to which a search turns when it meets a fault. A saved policy's stay on."""


def make_setup(
    session: Session,
    study: Study,
    constraints: Constraints,
    saved: Policy | None = None,
    overflowing: tuple[int, ...] = (),
) -> Setup:
    """Return the set-up of a search, with the default aim.

    `overflowing` are the held-out samples whose ranges the probes must allow for.
    """
    problem = session.problem
    groups = first_groups(problem.layers, constraints)
    sensitivity = _probed(session, study, groups, overflowing)
    if wanted := quantisable_in_search(problem.layers, constraints, saved):
        sensitivity.calibrated = _calibrated(session, study, wanted)
        if (
            saved
            and quantised_in_policy(problem.layers, saved)
            and not sensitivity.calibrated.formats
        ):
            saved = None
        elif saved and not saved.calibration:
            saved = with_calibration(problem.layers, saved, sensitivity.calibrated)
    fallbacks = saved.options.model_dump(include=_FALLBACKS) if saved else {}
    base = problem.options.changed({**fallbacks, **problem.rewrites})
    capabilities = session.description.capabilities
    space = Space(problem.layers, groups, constraints, capabilities, base, sensitivity)
    return Setup(problem, space, sensitivity, saved=saved, overflowing=overflowing)


def _probed(
    session: Session, study: Study, groups: list[list[str]], overflowing: tuple[int, ...]
) -> Sensitivity:
    """Return the probes' results, which are kept in the study unless they were cut short."""
    conditions = [given for given in (overflowing, session.problem.rewrites) if given]
    key = f"sensitivity:{digest([groups, *conditions] if conditions else groups)}"
    kept = study.recall(key)
    sensitivity = None if kept is None else Sensitivity.model_validate(kept)
    if sensitivity is None or sensitivity.predates_rescaling():
        prober = Prober(session, session.problem, session.clock.allow(_PROBE_SHARE), overflowing)
        sensitivity = prober.probe(groups, may_rescale=True)
        if prober.complete:
            study.keep(key, sensitivity.model_dump(mode="json"))
    return sensitivity


def _calibrated(session: Session, study: Study, wanted: LayersByFormat) -> Calibrated:
    key, give_up = f"calibration:{digest(wanted)}", session.clock.allow(_CALIBRATION_SHARE)
    if (kept := study.recall(key)) is not None:
        return Calibrated.model_validate(kept)
    try:
        calibrated = calibrate(session, session.problem, wanted, give_up=give_up)
    except Stopped:
        session.warn(Caution.CALIBRATION_CUT_SHORT())
        return Calibrated()
    study.keep(key, calibrated.model_dump(mode="json"))
    return calibrated
