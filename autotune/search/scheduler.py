"""Keeping the workers busy with trials, and telling the study their results."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from autotune.evaluate.session import Session
from autotune.rewrites.canonical import without_canonical
from autotune.search.assessment import Assessment
from autotune.search.canonical_form import measures_worse
from autotune.search.confirmation import Resurvey
from autotune.search.engines import BUILDS_TO_GO_ON, Engines
from autotune.search.faulty_convolutions import avoid_faulty_convolutions
from autotune.search.history import Proposal, Trial
from autotune.search.sampler import TrialSource
from autotune.search.state import SearchState
from autotune.search.weak_typing import fall_back_or_give_up
from autotune.spec.errors import BackendError
from autotune.spec.notices import Progress
from autotune.spec.policy import policy_key
from autotune.spec.summary import Stop

log = logging.getLogger(__name__)


class Scheduler:
    """`limit` gives the number of builds that the search may make in all."""

    def __init__(
        self,
        session: Session,
        state: SearchState,
        engines: Engines,
        source: TrialSource,
        limit: Callable[[Assessment], int],
        resurvey: Resurvey | None,
    ) -> None:
        self._session, self._state, self._engines, self._source = session, state, engines, source
        self.limit, self._resurvey = limit, resurvey

    def run(self) -> Stop:
        """Build trials until there is a reason to stop, and return that reason."""
        session, state, engines = self._session, self._state, self._engines
        while engines.has_time_for(BUILDS_TO_GO_ON if state.assessment.within_budget else 0):
            if self._resurvey and measures_worse(state.assessment):
                self._return_to_exported_graph(self._resurvey)
            fall_back_or_give_up(session, state, self.limit(state.assessment), self._builds_left)
            if self._builds_left > 0:
                avoid_faulty_convolutions(session, state)
            self._start_trials()
            if not engines.busy and not state.pending:
                return self._reason_to_stop()
            self._record(engines.collect())
        self._record(engines.collect(cancel=True))
        state.study.abandon_own()
        state.refresh()
        return Stop.INTERRUPTED if session.clock.interrupted else Stop.TIME_LIMIT

    def _return_to_exported_graph(self, resurvey: Resurvey) -> None:
        log.info(Progress.REWRITES_DROPPED())
        old = self._state.setup
        self._session.share(replace(self._session.problem, rewrites={}))
        new = resurvey(old.overflowing)
        space = new.space.under(without_canonical(old.space.base))
        self._state.change_setup(replace(new, space=space, saved=old.saved))

    @property
    def _builds_left(self) -> int:
        state = self._state
        return self.limit(state.assessment) - state.history.builds - len(state.pending)

    def _reason_to_stop(self) -> Stop:
        if self._state.assessment.saved_policy_passes:
            return Stop.SAVED_POLICY
        if self._builds_left <= 0:
            return Stop.TRIAL_LIMIT
        return Stop.CONVERGED if self._state.assessment.best else Stop.EXHAUSTED

    def _start_trials(self) -> None:
        """Start as many trials as there are idle workers, beginning with the baseline."""
        engines, pool = self._engines, self._session.pool
        if engines.needs_baseline and not engines.busy:
            self._start_baseline()
        pool.resize(engines.jobs)
        while (
            (engines.busy or not engines.needs_baseline) and pool.has_room and self._builds_left > 0
        ):
            if (template := self._source.template()) is None:
                break
            if proposal := self._source.ask(template):
                engines.start(proposal)
            self._state.refresh()

    def _start_baseline(self) -> None:
        """Build the study's baseline, which every process does in order to time it on its GPU."""
        self._state.refresh()
        wanted = self._source.template()
        if (baseline := self._baseline(wanted)) is None:
            return
        if baseline == wanted:
            self._source.ask(baseline)
        self._engines.start(baseline)
        self._state.refresh()

    def _baseline(self, wanted: Proposal | None) -> Proposal | None:
        """Return the baseline that the study has, or else the seed that is to become it."""
        state = self._state
        baselines = (trial for trial in state.history.trials.values() if trial.cost == 1)
        seeds = (
            s for s in state.setup.seeds if s == wanted or policy_key(s.policy) in state.pending
        )
        built = (tried.trial for tried in state.assessment.trials if tried.trial.failure is None)
        if (trial := next(baselines, None)) is None and (seed := next(seeds, None)):
            return seed
        trial = trial or next(built, None)
        return Proposal(trial.policy, trial.origin) if trial else None

    def _record(self, trials: Sequence[Trial]) -> None:
        state, setup = self._state, self._state.setup
        for trial in trials:
            known = state.history.trials.get(trial.key)
            if trial.failure and known and not known.failure and self._engines.needs_baseline:
                raise BackendError(f"the study's baseline cannot be built here: {trial.failure}")
            if not trial.failure and not self._session.measures:
                cost = setup.costs.relative(setup.space.point(trial.policy))
                trial = trial.model_copy(update={"cost": cost})
            state.study.tell(trial)
        if trials:
            state.refresh()
        state.refresh_if_due()
