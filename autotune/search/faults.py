"""Reading the trials for signs that the runtime, and not rounding, is at fault."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from autotune.search.error_model import ErrorModel
from autotune.search.records import Record
from autotune.search.space import CHOICES, NEEDS_TF32, PLAIN, Point, Space
from autotune.tensors import Array

_FAR_ABOVE = 16.0  # times the simulated RMS
_FAR_ABOVE_FP32 = 100.0  # fp32's own noise is known only roughly
_OFTEN = 0.25

UNSTABLE = "gives different answers from run to run"

Trial = tuple[Point, Record]
Use = tuple[str, int]
"""An operator and a choice."""
Dropped = dict[Use, str | None]
"""The reason for each use; None where it is only suspected, and so avoided."""


@dataclass(frozen=True)
class _Seen:
    point: Point
    record: Record
    uses: Counter[Use]
    good: bool

    def distance(self, other: _Seen) -> tuple[bool, int, bool]:
        """Of two that are equally near, the good one counts as nearer."""
        differing = int(np.count_nonzero(np.array(self.point.choices) != other.point.choices))
        return self.point.barriers != other.point.barriers, differing, not other.good


def tf32_meaning(errors: ErrorModel, trials: Sequence[Trial]) -> dict[bool, bool]:
    """For each value of the option, whether products really drop to TF32.

    Some runtimes ignore the option, and older GPUs have no TF32.
    """
    whole = {r.label: (p, r) for p, r in trials if r.failure is None and r.label.startswith("fp32")}
    if len(whole) == 2 and errors.probed:
        point = whole["fp32"][0]
        coarse, fine = (errors.prior_rms(point, tf32) for tf32 in (True, False))
        checks = errors.problem.checks
        on, off = np.array([whole[label][1].rms_errors(checks) for label in ("fp32+tf32", "fp32")])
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
    found = np.array(record.rms_errors(errors.problem.checks))
    if not errors.probed:
        return bool(np.isinf(found).any())
    floor = errors.prior_rms(errors.space.whole("fp32", "fp32"), False)
    bound = np.maximum(_FAR_ABOVE * expected, _FAR_ABOVE_FP32 * np.minimum(floor, expected))
    missed = np.array(record.shares(checks)) > 1
    return bool(np.isfinite(expected).all() and (errors.smooth & missed & (found > bound)).any())


def dropped_choices(errors: ErrorModel, trials: Sequence[Trial]) -> Dropped:
    """Each operator and choice that proved unsafe on this runtime, with the reason.

    Many faults lie in one mix of choices that are each sound, and then nothing is dropped.
    """
    seen = [
        _Seen(p, r, _uses(errors.space, p), r.sound and not is_wrong(errors, p, r))
        for p, r in trials
    ]
    proven = {use for each in seen if each.good for use in each.uses}
    dropped: Dropped = {}
    for faulty in sorted(
        (s for s in seen if not s.good), key=lambda s: len(s.uses.keys() - proven)
    ):
        uses = [use for use, _ in faulty.uses.most_common()]
        if any(dropped.get(use) for use in uses):
            continue
        if faulty.record.unstable:
            uses.sort(key=lambda use: (use in proven, CHOICES[use[1]] == "fp16"))
            verdict = next(filter(None, (_instability(use, seen) for use in uses)), {})
            dropped.update({use: why for use, why in verdict.items() if not dropped.get(use)})
            continue
        for use in [u for u in uses if u not in proven and CHOICES[u[1]] not in PLAIN][:1]:
            others = [each for each in seen if use not in each.uses]
            nearest = min(others, key=faulty.distance, default=faulty)
            if nearest.good:
                dropped[use] = "cannot be built" if faulty.record.failure else "is miscompiled"
    return dropped


def _instability(use: Use, seen: Sequence[_Seen]) -> Dropped:
    """The engines that use a choice most decide, since in a few layers its fault may be rare."""
    judged = [each for each in seen if each.good or each.record.unstable]
    most = max(each.uses[use] for each in judged)
    verdicts = [each.good for each in judged if each.uses[use] == most]
    if 2 * sum(verdicts) >= len(verdicts):
        return {}
    operator, choice = use
    relatives: Dropped = {(operator, other): None for other in _relatives(choice)}
    return {**relatives, use: None if any(verdicts) else UNSTABLE}


def clashing(space: Space, trials: Sequence[Trial], best: Point | None) -> list[Use]:
    """Where two choices are often unstable together, the one that the best candidate uses less."""
    pairs = [
        (set(combinations(sorted(_uses(space, point)), 2)), record.unstable is not None)
        for point, record in trials
        if record.failure is None
    ]
    built = Counter(pair for each, _ in pairs for pair in each)
    unexplained = [each for each, unstable in pairs if unstable]
    kept = _uses(space, best) if best else Counter()
    avoided = []
    while counts := Counter(pair for each in unexplained for pair in sorted(each)):
        worst = max(counts, key=lambda pair: (counts[pair], -built[pair]))
        if counts[worst] >= max(2, _OFTEN * built[worst]):
            avoided.append(min(worst, key=lambda use: (kept[use], use[1])))
        unexplained = [each for each in unexplained if worst not in each]
    return avoided


def distrusted(space: Space, dropped: Dropped, point: Point, record: Record) -> Record:
    """`record`, marked as unstable if it uses a choice that was unstable in another engine."""
    if record.sound and UNSTABLE in dropped.values():
        for operator, choice in _uses(space, point):
            if dropped.get((operator, choice)) == UNSTABLE:
                reason = f"it has {operator} in {CHOICES[choice]}, which {UNSTABLE} on this runtime"
                return record.model_copy(update={"unstable": reason})
    return record


def dropped_mask(space: Space, dropped: Iterable[Use]) -> Array:
    """By group and choice."""
    mask = np.zeros_like(space.allowed)
    for operator, choice in dropped:
        mask[[group.operator == operator for group in space.groups], choice] = True
    return mask


def _uses(space: Space, point: Point) -> Counter[Use]:
    pairs = zip(space.groups, point.choices, strict=True)
    return Counter((group.operator, choice) for group, choice in pairs if group.lead.is_product)


def _relatives(choice: int) -> list[int]:
    """If one form that is made of fp32 kernels is unstable, the others are likely to be."""
    fp32 = [CHOICES.index("fp32"), *np.flatnonzero(NEEDS_TF32).tolist()]
    return fp32 if choice in fp32 else []
