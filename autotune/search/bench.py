"""What a worker process holds between tasks: the problem, the back end, and turns on the GPU."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from autotune.backends.base import Backend
from autotune.search import wire
from autotune.search.problem import Problem
from autotune.search.scratch import scratch_root

_LONG_TURN_SECONDS = 0.4


class Bench:
    problem: Problem
    threads: int

    def __init__(self, say_waiting: Callable[[bool], None]) -> None:
        self._say_waiting = say_waiting
        self._open: Callable[[], Backend]
        self.memo: dict[str, Any] = {}
        """For what tasks compute from the problem and want to keep."""

    def set_up(self, opener: Callable[[], Backend], shared: Any, threads: int) -> None:
        self._open, self.threads = opener, threads
        if shared is not None:
            self.problem = wire.open_shared(*shared)

    @cached_property
    def backend(self) -> Backend:
        return self._open()

    @contextmanager
    def gpu(self, *, alone: bool) -> Iterator[Turn]:
        """Take a turn on the GPU, among all of this user's runs. Timing needs it `alone`."""
        with ExitStack() as stack:
            yield Turn(stack, self.backend.gpu_id(), alone, self._say_waiting)


class Turn:
    def __init__(
        self, stack: ExitStack, gpu: str | None, alone: bool, say_waiting: Callable[[bool], None]
    ) -> None:
        self._stack, self._gpu, self._alone, self._say_waiting = stack, gpu, alone, say_waiting
        self._take()

    def give_way(self) -> float:
        """Let others go first if this turn has been long. Returns the seconds that it waited."""
        start = time.monotonic()
        if start < self._since + _LONG_TURN_SECONDS:
            return 0.0
        self._stack.close()
        self._take()
        return self._since - start

    def _take(self) -> None:
        if self._gpu is not None:
            self._say_waiting(True)
            self._stack.enter_context(_lock(scratch_root() / self._gpu, self._alone))
            self._say_waiting(False)
        self._since = time.monotonic()


@contextmanager
def _lock(stem: Path, alone: bool) -> Iterator[None]:
    if sys.platform == "win32":
        with FileLock(f"{stem}.lock"):
            yield
        return
    import fcntl

    with stem.with_suffix(".lock").open("w") as lock:
        with stem.with_suffix(".queue").open("w") as gate:  # keeps sharers from starving a timer
            fcntl.flock(gate, fcntl.LOCK_EX)
            fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
