"""Reading the trials for signs that the runtime, and not rounding, is at fault."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from enum import Enum
from itertools import combinations

import numpy as np

from autotune.evaluate.engines.measurement import Measurement
from autotune.search.models.prior import Tf32
from autotune.search.setup import Observed, Setup
from autotune.search.space import Point, Space
from autotune.spec.tensors import Array

_FAR_ABOVE = 16.0  # times the RMS error that rounding explains
_FAR_ABOVE_FP32 = 100.0  # fp32's own noise is known only roughly
_OFTEN = 0.25
_DISTINCT = 10.0  # the ratio at which TF32's error can be told from fp32's


class RuntimeFault(Enum):
    UNBUILDABLE = "cannot be built"
    MISCOMPILED = "is miscompiled"
    UNSTABLE = "gives different answers from run to run"


RoleFormat = tuple[str, int]
"""A product's role, and the index of its format."""


def detect_tf32(setup: Setup, off: Measurement | None, on: Measurement | None = None) -> Tf32:
    """Return what TF32 means here, from one policy's error with it `off` and perhaps `on`."""
    if not setup.space.capabilities.tf32:
        return Tf32.NEVER
    if off is None or not setup.prior.probed or not setup.space.traits.timed:
        return Tf32.AS_ASKED
    point, checks = setup.space.point(off.policy), setup.problem.checks
    coarse, fine = (setup.prior.rms(point, tf32) for tf32 in (True, False))
    rms_off, rms_on = (np.array(measurement.rms_errors(checks)) for measurement in (off, on or off))
    plausible = np.maximum(rms_on, rms_off) < _FAR_ABOVE * coarse
    telling = setup.problem.smooth & (coarse > _DISTINCT * fine) & plausible
    between = np.sqrt(coarse * fine)
    if telling.any() and (rms_off > np.maximum(between, rms_on / 3))[telling].all():
        return Tf32.ALWAYS
    if telling.any() and on is not None and (rms_on < between)[telling].all():
        return Tf32.NEVER
    return Tf32.AS_ASKED


def is_miscompiled(setup: Setup, tf32: Tf32, point: Point, measurement: Measurement) -> bool:
    """Return whether it missed the budget with an error far above what rounding explains."""
    prior, checks = setup.prior, setup.problem.checks
    if not setup.space.traits.timed or not measurement.sound or measurement.used(checks) <= 1:
        return False
    if measurement.policy.options.fp16_flag:  # it promises no precision
        return False
    rms = np.array(measurement.rms_errors(checks))
    if not prior.probed:
        return bool(np.isinf(rms).any())
    expected = prior.rms(point, tf32.applies(point.options.tf32))
    floor = prior.rms(setup.space.uniform("fp32", "fp32"), False)
    bound = np.maximum(_FAR_ABOVE * expected, _FAR_ABOVE_FP32 * np.minimum(floor, expected))
    missed = setup.problem.smooth & (np.array(measurement.shares(checks)) > 1)
    return bool(np.isfinite(expected).all() and (missed & (rms > bound)).any())


def role_formats(space: Space, point: Point) -> Counter[RoleFormat]:
    """Count the point's products by their role and format."""
    pairs = zip(space.groups, point.choices, space.is_product, strict=True)
    return Counter(
        (group.kernel_family, choice) for group, choice, is_product in pairs if is_product
    )


def faulty_formats(space: Space, trials: Sequence[Observed]) -> dict[RoleFormat, RuntimeFault]:
    """Return the formats that proved unsafe wherever they have a certain role.

    Many faults lie in one mix of choices that are each sound, and then nothing is listed. Of the
    formats in an unstable engine, the first suspect is the commonest among all unstable engines.
    """
    used = {tried: role_formats(space, tried.point) for tried in trials}
    proven = {role_format for tried in trials if tried.good for role_format in used[tried]}
    explains = Counter(pair for tried in trials if tried.trial.unstable for pair in used[tried])
    faults: dict[RoleFormat, RuntimeFault] = {}
    bad = (tried for tried in trials if not tried.good)
    for tried in sorted(bad, key=lambda tried: len(used[tried].keys() - proven)):
        suspects = [role_format for role_format, _ in used[tried].most_common()]
        if not faults.keys().isdisjoint(suspects):
            continue
        if tried.trial.unstable:
            suspects.sort(
                key=lambda role_format: (
                    -explains[role_format],
                    role_format in proven,
                    role_format[1] == space.index["fp16"],
                )
            )
            unstable = [
                role_format for role_format in suspects if _always_unstable(role_format, used)
            ]
            faults.update(dict.fromkeys(unstable[:1], RuntimeFault.UNSTABLE))
            continue
        composite = _unproven(space, tried, proven)
        others = [t for t in trials if len(composite) == 1 and composite[0] not in used[t]]
        if others and min(others, key=lambda other: _distance(space, tried, other)).good:
            faults[composite[0]] = (
                RuntimeFault.UNBUILDABLE if tried.trial.failure else RuntimeFault.MISCOMPILED
            )
    return faults


def role_tests(
    space: Space, trials: Sequence[Observed], known: Collection[RoleFormat]
) -> Iterator[Point]:
    """Yield, for a fault that several roles may have caused, a point with only the commonest."""
    proven = {
        role_format
        for tried in trials
        if tried.good
        for role_format in role_formats(space, tried.point)
    }
    fp32 = space.index["fp32"]
    for tried in trials:
        suspects = [] if tried.trial.unstable else _unproven(space, tried, proven)
        if suspects[1:] and not any(role_format in known for role_format in suspects):
            choices = np.array(tried.point.choices)
            cleared = mask(space, suspects[1:])[np.arange(len(choices)), choices]
            choices[cleared & space.allowed[:, fp32]] = fp32
            yield replace(tried.point, choices=tuple(choices.tolist()))


def risky_formats(
    space: Space, trials: Sequence[Observed], best: Observed | None
) -> list[RoleFormat]:
    """Return the formats that are better avoided in a role, though not proved unstable.

    Those are the formats made of fp32 kernels where one of them is unstable, and of two that are
    often unstable together, the one that the best candidate has less of.
    """
    wide = [k for k, form in enumerate(space.formats) if form.needs_tf32 or form.name == "fp32"]
    unstable = [
        role_format
        for role_format, fault in faulty_formats(space, trials).items()
        if fault is RuntimeFault.UNSTABLE
    ]
    risky = [(role, k) for role, choice in unstable if choice in wide for k in wide]
    ran = (tried for tried in trials if tried.trial.failure is None)
    pairs = {
        tried: list(combinations(sorted(role_formats(space, tried.point)), 2)) for tried in ran
    }
    built = Counter(pair for listed in pairs.values() for pair in listed)
    unexplained = [pairs[tried] for tried in pairs if tried.trial.unstable]
    kept = role_formats(space, best.point) if best else Counter()
    while counts := Counter(pair for listed in unexplained for pair in listed):
        worst = max(counts, key=lambda pair: (counts[pair], -built[pair]))
        if counts[worst] >= max(2, _OFTEN * built[worst]):
            risky.append(min(worst, key=lambda role_format: (kept[role_format], role_format[1])))
        unexplained = [listed for listed in unexplained if worst not in listed]
    return risky


def mask(space: Space, listed: Iterable[RoleFormat]) -> Array:
    """Return the `listed` pairs as a boolean array by group and format."""
    masked = np.zeros_like(space.allowed)
    for role, choice in listed:
        masked[[group.kernel_family == role for group in space.groups], choice] = True
    return masked


def choices_of(space: Space, trials: Iterable[Observed]) -> Array:
    """Return what any of `trials` has, as a boolean array by group and format."""
    chosen = np.zeros_like(space.allowed)
    for tried in trials:
        chosen[np.arange(len(chosen)), list(tried.point.choices)] = True
    return chosen


def _unproven(space: Space, tried: Observed, proven: Collection[RoleFormat]) -> list[RoleFormat]:
    """Return its composite formats that no good engine has had in that role, commonest first."""
    commonest = (role_format for role_format, _ in role_formats(space, tried.point).most_common())
    composite = space.is_quantised | [bool(form.products) for form in space.formats]
    return [
        role_format
        for role_format in commonest
        if role_format not in proven and composite[role_format[1]]
    ]


def _always_unstable(role_format: RoleFormat, used: dict[Observed, Counter[RoleFormat]]) -> bool:
    """Return whether no engine that has the most of `role_format` is good.

    Only those decide, since in a few layers its fault may be rare.
    """
    judged = [tried for tried in used if tried.good or tried.trial.unstable]
    most = max(used[tried][role_format] for tried in judged)
    return not any(tried.good for tried in judged if used[tried][role_format] == most)


def _distance(space: Space, a: Observed, b: Observed) -> tuple[int, ...]:
    """Return a key for how far `b` is from `a`, where tensor types count before formats.

    Of two that are equally near, a good one is nearer.
    """
    pairs = [(x, y) for x, y in zip(a.point.choices, b.point.choices, strict=True) if x != y]
    types = sum(space.formats[x].result != space.formats[y].result for x, y in pairs)
    return a.point.barriers != b.point.barriers, types, len(pairs), not b.good
