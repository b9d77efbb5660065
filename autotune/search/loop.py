"""The loop of a search: build trials, confirm the best, and search on if it is rejected."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from optuna.samplers import BaseSampler
from threadpoolctl import threadpool_limits

from autotune.evaluate.session import Session
from autotune.search import finalists
from autotune.search.assessment import Assessment
from autotune.search.confirmation import Confirmation, Outcome, Resurvey
from autotune.search.engines import Engines
from autotune.search.history import Entry, Relaxed, Trimming
from autotune.search.sampler import TrialSource
from autotune.search.scheduler import Scheduler
from autotune.search.setup import Setup
from autotune.search.state import SearchState
from autotune.search.study import Study
from autotune.spec.policy import Exposure
from autotune.spec.summary import Stop

_MOST_REJECTIONS = 4  # of finalists, after which nothing new is built
# While builds keep the cores busy, BLAS threads spend minutes waiting for each other.
_one_blas_thread = partial(threadpool_limits, limits=1, user_api="blas")


@dataclass(frozen=True, kw_only=True)
class Controls:
    """How a search is run, as opposed to what it searches."""

    limit: Callable[[Assessment], int] = lambda _: 0
    """Gives the number of builds that it may make in all."""
    sampler: BaseSampler | None = None
    """Replaces the default sampler."""
    seed: int = 0
    build_timeout: float | None = None
    observer: Callable[[Assessment, Sequence[Entry], float], None] = lambda *_: None
    """Gets the history's new entries, and the seconds that a build takes."""
    resurvey: Resurvey | None = None
    inherited: Exposure | None = None
    """The exposure of the policy that the search starts from."""


class Search:
    def __init__(self, session: Session, setup: Setup, study: Study, controls: Controls) -> None:
        self._observer, self._keeps_all_engines = controls.observer, False
        self._trims = controls.sampler is None
        self.engines = Engines(session, controls.build_timeout)
        self._state = state = SearchState(setup, study, self._on_append)
        source = TrialSource(state, controls.sampler, controls.seed)
        self._scheduler = Scheduler(
            session, state, self.engines, source, controls.limit, controls.resurvey
        )
        self._confirmation = Confirmation(
            session, state, self.engines, controls.resurvey, controls.inherited
        )

    def run(self) -> Outcome:
        """Search until a finalist is confirmed or none is left."""
        state, confirmation = self._state, self._confirmation
        with _one_blas_thread():
            self._open()
            self._build_trials()
            state.append(Relaxed())
            stop = self._build_trials()
            if self._trims:
                state.append(Trimming())
                self._build_trials()
            while shortlist := confirmation.finalists():
                if any(finalist.trial.key not in state.history.timings for finalist in shortlist):
                    confirmation.time_in_turn(shortlist)
                    continue
                leader = finalists.leader(state.assessment, shortlist)
                if outcome := confirmation.confirm(leader, stop):
                    return outcome
                if len(state.history.rejected) < _MOST_REJECTIONS:
                    stop = self._build_trials()
            return confirmation.miss(stop)

    def sample(self, setup: Setup, trials: int) -> Assessment:
        """Build under `setup` until there are `trials` builds in all, and keep every engine."""
        self._state.change_setup(setup)
        self._scheduler.limit, self._keeps_all_engines = lambda _: trials, True
        with _one_blas_thread():
            if not self._state.history.entries:
                self._open()
            self._scheduler.run()
        return self._state.assessment

    def _open(self) -> None:
        self._state.load_trials()
        self._confirmation.catch_up()
        self._state.refresh()

    def _build_trials(self) -> Stop:
        stop = self._scheduler.run()
        self._confirmation.catch_up()
        return stop

    def _on_append(self, entries: Sequence[Entry]) -> None:
        """Tell the observer, and delete the engines that can no longer be needed."""
        assessment, engines = self._state.assessment, self.engines
        self._observer(assessment, entries, engines.typical_seconds / engines.jobs)
        if self._keeps_all_engines:
            kept = assessment.trials
        else:
            kept = [*finalists.finalists(assessment), *finalists.rivals(assessment)]
        engines.keep_only({candidate.trial.key for candidate in kept})
