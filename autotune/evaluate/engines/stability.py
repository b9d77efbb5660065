"""Telling an engine whose runs differ by rounding from one whose kernels have a race."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Collection

import numpy as np

from autotune.spec.metrics import difference, scale_of
from autotune.spec.tensors import Array, Tensors, is_float

# How far apart two runs may be, as a multiple of the smaller one's error.
_BY_ROUNDING = 3.0
_BY_A_GLITCH = 0.5  # where nearly all runs give the same bits
_SELDOM = 0.1  # of the runs
_COARSEST_ROUNDING = 2.0**-6
_FINEST_ROUNDING = 2.0**-20


class Glitches:
    """Watches a series of runs for single ones that differ, in an engine that is otherwise exact.

    An engine that sums in a varying order differs in most runs. One that differs in only a few has
    a race, whose worst result these runs need not have shown. So a much smaller difference counts
    against it.
    """

    def __init__(self, ignored: Collection[str]) -> None:
        self._ignored, self._runs, self._changes = ignored, 0, 0
        self._recent: defaultdict[int, deque[Tensors]] = defaultdict(lambda: deque(maxlen=2))
        self._first_seen: str | None = None

    def add(self, index: int, outputs: Tensors, expected: Tensors) -> None:
        """Take the next run on the sample `index`."""
        recent, self._runs = self._recent[index], self._runs + 1
        if recent and changed(outputs, recent[-1]):
            self._changes += 1
            if not self._first_seen and not changed(outputs, recent[0]):
                odd = recent[-1]
                self._first_seen = instability(odd, outputs, expected, self._ignored, _BY_A_GLITCH)
        recent.append(outputs)

    @property
    def fault(self) -> str | None:
        """Describe a glitch, if there was one and the runs seldom changed."""
        if self._first_seen and self._changes < _SELDOM * self._runs:
            return f"{self._first_seen}, though nearly all runs give the same bits"
        return None


def changed(now: Tensors, before: Tensors) -> list[str]:
    """Return the outputs that differ in any bit between two runs."""
    return [] if now is before else [n for n in now if not _same_bits(now[n], before[n])]


def instability(
    now: Tensors,
    before: Tensors,
    expected: Tensors,
    ignored: Collection[str],
    factor: float = _BY_ROUNDING,
) -> str | None:
    """Describe an output that moved by over `factor` times its error, or return None.

    Two runs that differ by rounding alone are about as far apart as each is from the reference.
    """
    names = (name for name in changed(now, before) if name not in ignored)
    moves = (_move(name, now[name], before[name], expected[name], factor) for name in names)
    return next(filter(None, moves), None)


def _move(name: str, a: Array, b: Array, truth: Array, factor: float) -> str | None:
    if a.shape != b.shape:
        return f"output {name!r} changes shape from run to run"
    if not is_float(a.dtype) or a.shape != truth.shape:
        return None  # the budget judges these, by the worst run
    errors = [float(difference(run, truth).max()) for run in (a, b)]
    if not any(map(math.isfinite, errors)):
        return None
    best, scale = min(filter(math.isfinite, errors)), scale_of(truth)
    moved = float(difference(a, b).max())
    if moved <= min(factor * best, scale * _COARSEST_ROUNDING) + scale * _FINEST_ROUNDING:
        return None
    return f"output {name!r} moves by {moved:.2g} between runs on one input (best error {best:.2g})"


def _same_bits(a: Array, b: Array) -> bool:
    return a.shape == b.shape and (bool(np.array_equal(a, b)) or a.tobytes() == b.tobytes())
