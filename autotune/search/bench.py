"""What a worker process holds between tasks: the problem, the back end, and turns on the GPU."""

from __future__ import annotations

import sys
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
    def gpu(self, *, alone: bool) -> Iterator[None]:
        """Take a turn on the GPU, among all of this user's runs. Timing needs it `alone`."""
        with ExitStack() as stack:
            if (name := self.backend.gpu_id()) is not None:
                self._say_waiting(True)
                stack.enter_context(_turn(scratch_root() / name, alone))
                self._say_waiting(False)
            yield


@contextmanager
def _turn(stem: Path, alone: bool) -> Iterator[None]:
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
