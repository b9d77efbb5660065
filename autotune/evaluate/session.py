"""The worker processes of one run, each with the runtime open and the problem at hand."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune import runtimes as backends
from autotune.evaluate.capacity import cores, jobs_that_fit
from autotune.evaluate.context import Context, Extensions
from autotune.evaluate.engines import engine_calls
from autotune.evaluate.engines.builds import Builds
from autotune.evaluate.problem import Problem
from autotune.execute import wire
from autotune.execute.clock import Clock
from autotune.execute.pool import Call, Pool
from autotune.execute.scratch import Scratch, scratch_failure
from autotune.runtimes import RuntimeFactory, machine
from autotune.runtimes.base import RuntimeSettings
from autotune.spec.errors import InputError, one_line
from autotune.spec.notices import Caution, Notice, Progress

log = logging.getLogger(__name__)


class Session:
    """The runtime starts up in a worker at once, while the caller prepares the problem."""

    def __init__(
        self,
        backend: str | RuntimeFactory,
        settings: RuntimeSettings,
        *,
        may_simulate: bool = False,
        timeout: float | None = None,
    ) -> None:
        backends.check_name(backend)
        self.clock, self.builds = Clock(timeout), Builds(self)
        self.warnings: list[str] = []
        self.watch: Callable[[], None] | None = None
        """It is called again and again while the session waits for its workers."""
        self.scratch, self._shares = Scratch(), itertools.count()
        self.pool = Pool(self.scratch.path, Context, self._on_poll)
        self.settings = replace(
            settings, cache=settings.cache or self.scratch.path / "kernels.cache"
        )
        self._opener = partial(
            backends.open_backend, backend, self.settings, may_simulate=may_simulate
        )
        self._description: engine_calls.Description | None = None
        self.pool.set_up(Context.set_up, self._opener, Extensions.registered())
        self._describing = self.pool.submit(Call(engine_calls.describe, limit=300))

    def __enter__(self) -> Session:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.pool.close()
        self.scratch.close()
        if isinstance(error, OSError):
            raise scratch_failure(error) from error

    @property
    def description(self) -> engine_calls.Description:
        """Return what the runtime is and can do, waiting for it to start up if need be."""
        if self._description is None:
            while self.pool.busy:
                self.pool.poll()
            self._description = self._describing.result()
            self._announce()
        assert self._description is not None
        return self._description

    @property
    def measures(self) -> bool:
        return self.description.capabilities.traits.timed

    def warn(self, *notices: Notice) -> None:
        """Log each warning once, and keep its words for the result."""
        for notice in notices:
            if str(notice) not in self.warnings:
                self.warnings.append(str(notice))
                log.warning(notice)

    def take(self, problem: Problem, jobs: int | None = 1, *, builds_in_turn: bool = False) -> None:
        """Hand the problem to the workers. With `jobs` None, their number suits the machine."""
        weights = problem.model.nbytes if problem.model else 0
        self.pool.resize(
            jobs or jobs_that_fit(self.description, weights, builds_in_turn=builds_in_turn)
        )
        self.pool.start_workers()
        self._model = problem.model and problem.model.stored_in(self.scratch.path / "weights")
        self._cores = max(1, cores() // self.pool.size), 1 if builds_in_turn else self.pool.size
        self.share(problem)

    def run(self, function: Callable[..., Any], *arguments: Any, limit: float = math.inf) -> Any:
        call = Call(function, arguments, limit)
        self.pool.run([call])
        return call.result()

    def folder(self, key: str) -> Path:
        """Return the folder for the files of the policy with that key."""
        return self.scratch.path / key

    def fresh_worker(self) -> None:
        self.pool.close(keep_unused=True)
        self.pool.resize(1)

    def expect_fresh_worker(self) -> None:
        """Let the next fresh worker start up while the GPU is busy."""
        if self.measures:
            self.pool.start_workers(spare=1)

    def check_gpu_is_free(self) -> None:
        """Warn if another process uses the GPU. Exactly one worker must have started CUDA."""
        gpu = self.description.gpu_id
        if gpu is not None and machine.gpu_processes(gpu) > 1:
            self.warn(Caution.GPU_SHARED())

    def share(self, problem: Problem) -> None:
        """Send the workers `problem`, which must have the same model as the last."""
        self.problem = problem
        stored = replace(problem, model=self._model)
        try:
            shared = wire.share(stored, self.scratch.path / f"samples-{next(self._shares)}")
        except (TypeError, AttributeError, RuntimeError, wire.PicklingError) as error:
            cause = one_line(error)
            raise InputError(f"the metric or task cannot be sent to a worker: {cause}") from None
        self.pool.set_up(
            Context.set_up, self._opener, Extensions.registered(), shared, *self._cores
        )

    def _announce(self) -> None:
        where = self.description.environment
        if not self.measures:
            self.warn(Caution.SIMULATED())
            self.warn(*self.description.capabilities.caveats)
            return
        log.info(Progress.RUNTIME(runtime=where.runtime, version=where.version, gpu=where.gpu))
        self.warn(*self.description.capabilities.caveats)
        if where.tf32_override is not None:
            self.warn(Caution.TF32_OVERRIDE())
        self.check_gpu_is_free()

    def _on_poll(self) -> None:
        if self.watch is not None:
            self.watch()
        self.clock.acknowledge()
