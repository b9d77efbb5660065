"""The end of a search: timing the finalists in turn, and confirming or rejecting the leader."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from autotune.evaluate.engines import engine_calls
from autotune.evaluate.holdout import seen_samples
from autotune.evaluate.session import Session
from autotune.probes.overflows import overflowing_samples
from autotune.search import finalists
from autotune.search.assessment import Assessment
from autotune.search.engines import BUILDS_TO_BE_THOROUGH, BUILDS_TO_GO_ON, Engines
from autotune.search.history import Rejected, TimedInTurn, Trial
from autotune.search.ledger import Ledger
from autotune.search.setup import Observed, Setup
from autotune.search.state import SearchState
from autotune.spec.errors import BackendError
from autotune.spec.notices import Progress
from autotune.spec.policy import Exposure
from autotune.spec.summary import Stop

log = logging.getLogger(__name__)

Resurvey = Callable[[tuple[int, ...]], Setup]
"""Makes the set-up again, with the ranges of the held-out samples at these indices."""


@dataclass(frozen=True)
class Outcome:
    final: Assessment
    stop: Stop
    chosen: Observed
    """The winner, or on a miss the closest candidate."""
    trial: Trial
    """Its last measurement."""
    confirmed: engine_calls.Confirmed | None
    met: bool
    faster: Mapping[str, Trial] = field(default_factory=dict)
    """By key, faster candidates than the winner as measured on every sample, fastest first."""


class Confirmation:
    """`inherited` is the exposure of the policy that the search starts from."""

    def __init__(
        self,
        session: Session,
        state: SearchState,
        engines: Engines,
        resurvey: Resurvey | None,
        inherited: Exposure | None,
    ) -> None:
        self._session, self._state, self._engines = session, state, engines
        self._resurvey = resurvey
        self._ledger = Ledger(state.study, state.setup.problem, 1 - (state.setup.margin or 0))
        if state.study.is_former:
            self._ledger.keep(Exposure(searched=None))
        if inherited is not None:
            self._ledger.keep(inherited)

    def catch_up(self) -> None:
        """Take in what confirmation has found, in this run or in any other."""
        state = self._state
        state.append(*self._ledger.news(state.history))
        old = state.setup
        overflowing = seen_samples.overflowing(old.problem, state.history.exposure)
        if self._resurvey and overflowing != old.overflowing:
            log.info(Progress.PROBING_AGAIN(samples=len(overflowing)))
            self._session.pool.resize(self._engines.jobs)
            new = self._resurvey(overflowing)
            state.change_setup(replace(new, space=new.space.under(old.space.base), saved=old.saved))

    def finalists(self) -> list[Observed]:
        """Return the finalists, of which there are fewer when time is short."""
        thorough = self._engines.has_time_for(BUILDS_TO_BE_THOROUGH)
        count = finalists.FINALISTS if thorough and self._session.measures else 1
        return finalists.finalists(self._state.assessment, count, hurried=not thorough)

    def time_in_turn(self, shortlist: Sequence[Observed]) -> None:
        """Time the finalists in turn with their rivals, and append the timings."""
        state, engines = self._state, self._engines
        rivals = [r for r in finalists.rivals(state.assessment) if engines.has_files(r.trial.key)]
        trials = [candidate.trial for candidate in dict.fromkeys([*shortlist, *rivals])]
        if len(trials) < 2 or not self._session.measures or not engines.has_time_for(0):
            state.append(TimedInTurn(dict.fromkeys(trial.key for trial in trials)))
        else:
            log.info(Progress.TIMING(engines=len(trials)))
            state.append(TimedInTurn(engines.time_in_turn(trials)))

    def confirm(self, finalist: Observed, stop: Stop) -> Outcome | None:
        """Return the outcome if the finalist wins. Otherwise append what was learnt."""
        assessment, acceptance = self._state.assessment, self._state.assessment.acceptance
        log.info(Progress.CONFIRMING(number=finalist.trial.number))
        checked, confirmed = self._check(finalist.trial, self._runs)
        must_keep_aim = finalist in assessment.contenders and not acceptance.is_exempt(finalist)
        if checked.used(assessment.setup.problem.checks) > (acceptance.aim if must_keep_aim else 1):
            self._reject(checked)
            return None
        faster = self._check_faster(assessment, finalist)
        if any(trial.unstable for trial in faster.values()):
            self.catch_up()
            return None  # The winner must now stand more runs.
        timed = checked.with_timing(assessment.history.timings.get(checked.key))
        return Outcome(assessment, stop, finalist, timed, confirmed, met=True, faster=faster)

    def miss(self, stop: Stop) -> Outcome:
        """Return the outcome with the closest candidate, checked on every sample if time allows."""
        assessment = self._state.assessment
        if (chosen := finalists.closest(assessment)) is None:
            if self._session.clock.interrupted:
                raise KeyboardInterrupt
            late = "the search stopped because it reached the time limit"
            cause = assessment.trials[-1].trial.failure if assessment.trials else late
            raise BackendError(f"no build succeeded: {cause}")
        known = assessment.history.rejected.get(chosen.trial.key)
        if not known and chosen.trial.sound and self._engines.has_time_for(BUILDS_TO_BE_THOROUGH):
            checked, confirmed = self._check(chosen.trial, engine_calls.CONFIRM_RUNS)
            self._ledger.keep_if_unstable(checked)
            if confirmed and checked.used(assessment.setup.problem.checks) > 1:
                return Outcome(assessment, stop, chosen, checked, confirmed, met=False)
        return Outcome(assessment, stop, chosen, known or chosen.trial, None, met=False)

    @property
    def _runs(self) -> int:
        """Return how many runs confirm an engine: more where the runtime may have races.

        It may if any engine has been unstable, or if its convolutions have proved faulty.
        """
        state = self._state
        unstable = (tried.trial.unstable for tried in state.assessment.trials)
        wary = state.history.exposure.unstable or any(unstable)
        wary = wary or state.setup.space.multiplies_windows
        return engine_calls.WARY_RUNS if wary else engine_calls.CONFIRM_RUNS

    def _check(self, trial: Trial, runs: int) -> tuple[Trial, engine_calls.Confirmed | None]:
        """Confirm a trial. After a miss, the search steers on more of the samples."""
        checked, confirmed = self._engines.confirm(trial, runs)
        setup, problem = self._state.setup, self._state.setup.problem
        if confirmed and problem.spare and checked.sound and checked.used(problem.checks) > 1:
            wider = problem.widened(confirmed.faulty)
            log.info(Progress.WIDER_SUBSET(samples=len(wider.searched)))
            self._session.share(wider)
            self._state.change_setup(replace(setup, problem=wider))
        return checked, confirmed

    def _reject(self, checked: Trial) -> None:
        setup, overflowing = self._state.setup, []
        may_survey = self._resurvey and setup.problem.unseen and setup.problem.runs_on_cpu
        if may_survey and checked.sound and self._engines.has_time_for(BUILDS_TO_GO_ON):
            with suppress(BackendError):  # The rejection then counts as a plain miss.
                ranges = setup.sensitivity.ranges
                overflowing = self._session.run(overflowing_samples, checked.policy, ranges)
        self._ledger.reject(checked, overflowing)
        self._state.append(Rejected(checked, overflows=bool(overflowing)))
        self.catch_up()

    def _check_faster(self, assessment: Assessment, winner: Observed) -> dict[str, Trial]:
        """Check faster candidates on every sample until one passes, for the report alone."""
        problem, checked = assessment.setup.problem, dict[str, Trial]()
        for rival in (
            finalists.faster_than(assessment, winner) if assessment.setup.margin != 0 else ()
        ):
            trial = assessment.history.rejected.get(rival.trial.key, rival.trial)
            if trial is rival.trial and len(problem.searched) < len(problem.samples):
                if not self._engines.has_time_for(BUILDS_TO_BE_THOROUGH):
                    break
                log.info(Progress.CHECKING_FASTER(number=trial.number))
                trial, _ = self._check(trial, engine_calls.CONFIRM_RUNS)
                self._ledger.keep_if_unstable(trial)
            checked[trial.key] = trial
            if trial.used(problem.checks) <= 1:
                break
        return checked
