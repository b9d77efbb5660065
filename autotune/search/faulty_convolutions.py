"""Turning to matrix products where the runtime's own wide convolutions prove faulty."""

from __future__ import annotations

from dataclasses import replace

from autotune.evaluate.session import Session
from autotune.rewrites.multiply_windows import MULTIPLY_WINDOWS
from autotune.search.assessment import Assessment
from autotune.search.state import SearchState
from autotune.spec.notices import Caution


def avoid_faulty_convolutions(session: Session, state: SearchState) -> None:
    """Have every later build multiply windows, once the trials give a reason to."""
    space = state.setup.space
    suits = MULTIPLY_WINDOWS.suits(space.capabilities.runtime) and space.multipliable.any()
    if not suits or space.multiplies_windows or space.capabilities.is_weak(space.base):
        return
    if _has_reason(state.assessment):
        session.warn(Caution.CONVOLUTIONS_MULTIPLIED())
        base = space.base.changed({MULTIPLY_WINDOWS.name: True})
        state.change_setup(replace(state.setup, space=space.under(base)))


def _has_reason(assessment: Assessment) -> bool:
    """Return whether the trials cast doubt on the runtime's convolutions that sum in fp32.

    They do if such a format was found faulty, or if any engine that has one was unstable. A race
    may be too rare to trace to its layer. They also do if a stored trial already multiplies
    windows, since the search that built it had found such a fault.
    """
    space = assessment.setup.space
    if any(
        family == "Conv" and MULTIPLY_WINDOWS.replaces(space.formats[choice])
        for family, choice in assessment.faulty_formats
    ):
        return True
    return any(
        MULTIPLY_WINDOWS.settings_in(tried.trial.policy.options)
        or (tried.trial.unstable and space.has_wide_convolution(tried.point))
        for tried in assessment.trials
    )
