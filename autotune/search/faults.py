"""Reading the trials for signs that the runtime, and not rounding, is at fault."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from autotune.search.error_model import ErrorModel
from autotune.search.records import Record
from autotune.search.space import CHOICES, NEEDS_TF32, PLAIN, Point, Space
from autotune.tensors import Array

_FAR_ABOVE = 16.0  # times the simulated RMS
_FAR_ABOVE_FP32 = 100.0  # fp32's own noise is known only roughly

UNSTABLE = "gives different answers from run to run"

Trial = tuple[Point, Record]
Dropped = dict[tuple[str, int], str | None]
"""The reason for each operator and choice; None where it is only suspected, and so avoided."""


def tf32_meaning(errors: ErrorModel, trials: Sequence[Trial]) -> dict[bool, bool]:
    """For each value of the option, whether products really drop to TF32.

    Some runtimes ignore the option, and older GPUs have no TF32.
    """
    whole = {r.label: (p, r) for p, r in trials if r.failure is None and r.label.startswith("fp32")}
    if len(whole) == 2 and errors.probed:
        point = whole["fp32"][0]
        coarse, fine = (errors.prior_rms(point, tf32) for tf32 in (True, False))
        on, off = (_rms(errors, whole[label][1]) for label in ("fp32+tf32", "fp32"))
        telling = errors.smooth & (coarse > 10 * fine) & (np.maximum(on, off) < _FAR_ABOVE * coarse)
        between = np.sqrt(coarse * fine)[telling]
        if telling.any() and (off[telling] > np.maximum(between, on[telling] / 3)).all():
            return {False: True, True: True}
        if telling.any() and (on[telling] < between).all():
            return {False: False, True: False}
    return {False: False, True: True}


def is_wrong(errors: ErrorModel, point: Point, record: Record) -> bool:
    """It missed the budget with an error far above what rounding explains."""
    checks = errors.problem.checks
    if not record.sound or record.used(checks) <= 1:
        return False
    expected = errors.prior_rms(point, errors.tf32_means[point.options.tf32])
    found = _rms(errors, record)
    if not errors.probed:
        return bool(np.isinf(found).any())
    floor = errors.prior_rms(errors.space.whole("fp32", "fp32"), False)
    bound = np.maximum(_FAR_ABOVE * expected, _FAR_ABOVE_FP32 * np.minimum(floor, expected))
    missed = np.array(record.shares(checks)) > 1
    return bool(np.isfinite(expected).all() and (errors.smooth & missed & (found > bound)).any())


def dropped_choices(errors: ErrorModel, trials: Sequence[Trial]) -> Dropped:
    """Each operator and choice that proved unsafe on this runtime, with the reason.

    An unstable engine condemns its commonest choice among those that no good engine has used, or
    else its commonest raised one: such a fault is too rare for passing runs to clear it. If only
    proven fp16 products are left, the fault lies in mixing them, and they are merely suspected. A
    wrong or unbuildable engine condemns a form beyond the plain ones that no good engine has used,
    provided that some engine with the same barriers was good.
    """
    space = errors.space
    bad = [not r.sound or is_wrong(errors, p, r) for p, r in trials]
    proven = {
        use for (p, _), b in zip(trials, bad, strict=True) if not b for use in _uses(space, p)
    }
    enough_barriers = {p.barriers for (p, _), b in zip(trials, bad, strict=True) if not b}
    dropped: Dropped = {}
    faulty = [(_uses(space, p), r) for (p, r), b in zip(trials, bad, strict=True) if b]
    for counts, record in sorted(faulty, key=lambda pair: len(pair[0].keys() - proven)):
        uses = [use for use, _ in counts.most_common()]
        if not dropped.keys().isdisjoint(uses):
            continue
        if record.unstable:
            uses.sort(key=lambda use: (use in proven, CHOICES[use[1]] == "fp16"))
            for operator, choice in uses[:1]:
                dropped.update({(operator, other): None for other in _relatives(choice)})
                cleared = (operator, choice) in proven and CHOICES[choice] == "fp16"
                dropped[operator, choice] = None if cleared else UNSTABLE
        elif record.policy.barriers in enough_barriers:
            for use in [u for u in uses if u not in proven and CHOICES[u[1]] not in PLAIN][:1]:
                dropped[use] = "cannot be built" if record.failure else "is miscompiled"
    return dropped


def distrusted(space: Space, dropped: Dropped, point: Point, record: Record) -> Record:
    """`record`, marked as unstable if it uses a choice that was unstable in another engine."""
    if record.sound and UNSTABLE in dropped.values():
        for operator, choice in _uses(space, point):
            if dropped.get((operator, choice)) == UNSTABLE:
                reason = f"it has {operator} in {CHOICES[choice]}, which {UNSTABLE} on this runtime"
                return record.model_copy(update={"unstable": reason})
    return record


def dropped_mask(space: Space, dropped: Dropped) -> Array:
    """By group and choice."""
    mask = np.zeros_like(space.allowed)
    for operator, choice in dropped:
        mask[[group.operator == operator for group in space.groups], choice] = True
    return mask


def _uses(space: Space, point: Point) -> Counter[tuple[str, int]]:
    pairs = zip(space.groups, point.choices, strict=True)
    return Counter((group.operator, choice) for group, choice in pairs if group.lead.is_product)


def _relatives(choice: int) -> list[int]:
    """If one form that is made of fp32 kernels is unstable, the others are likely to be."""
    fp32 = [CHOICES.index("fp32"), *np.flatnonzero(NEEDS_TF32).tolist()]
    return fp32 if choice in fp32 else []


def _rms(errors: ErrorModel, record: Record) -> Array:
    values = (record.rms.get(check.label) for check in errors.problem.checks)
    return np.array([np.inf if value is None else value for value in values])
