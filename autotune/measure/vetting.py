"""Whether a budget makes sense for the outputs that the reference gives."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from autotune.budget import Check
from autotune.compare import select
from autotune.errors import InputError, some
from autotune.metrics import KL
from autotune.tensors import Array, Tensors, is_float


def check_expected(checks: Sequence[Check], outputs: Tensors, which: str) -> None:
    """`checks` include the parts that are ignored."""
    refuse_nan(checks, outputs, which)
    for check in checks:
        whole = outputs[check.output]
        if not check.excluded and whole.size and not select(check, whole).size:
            raise InputError(f"--max-err {check.label!r} selects nothing of shape {whole.shape}")
    covered = {name for c in checks if c.index == (...,) for name in (c.output, *c.steering)}
    for name in {check.output for check in checks} - covered:
        rest = Check(name, name, 0, excluded=tuple(c.index for c in checks if c.output == name))
        if select(rest, outputs[name]).size:
            raise InputError(
                f"the slices leave part of output {name!r} without a budget; "
                f"add --max-err {name}=VALUE for the rest"
            )


def refuse_nan(checks: Sequence[Check], outputs: Tensors, which: str) -> None:
    for check in (check for check in checks if check.limit < math.inf):
        for name in check.steering or [check.output]:
            if is_float(outputs[name].dtype) and np.isnan(select(check, outputs[name])).any():
                raise InputError(f"the reference output {name!r} has a NaN on {which}")


def unchecked(
    parts: Sequence[Check], expected: Sequence[Tensors], need_one: bool = False
) -> list[str]:
    """Warnings of what is ignored, and of limits that no value could miss.

    Refuses slices that blind the metric.
    """
    causes: dict[str, list[str]] = {}
    compared = False
    for check in (part for part in parts if part.limit < math.inf):
        metric, measured = check.metric, not (check.exact or check.counted)
        if measured and metric is KL and _are_probabilities(_values(check, expected)):
            raise InputError(f"kl takes logits, and {check.label!r} holds probabilities")
        if not any(each[check.output].size for each in expected):
            cause = "the output is empty on every sample; give --data on which it is not"
        elif next(_values(check, expected), None) is None:
            cause = "the slices leave no value of the output for it"
        elif measured and is_blind(check, expected):
            cause = (
                f"{metric.name} compares the values of a row with one another, and no row has "
                "two to tell apart; use another --metric"
            )
            if check.excluded or check.index != (...,):
                what = f"the rest of {check.label!r}" if check.excluded else repr(check.label)
                raise InputError(f"the limit on {what} cannot fail: {cause}, or other slices")
        else:
            compared, ceiling = True, 1 if check.counted else metric.ceiling
            if check.limit < ceiling:
                continue
            cause = f"its error cannot exceed {ceiling:g}"
        causes.setdefault(cause, []).append(check.label)
    found = [f"the limit on {some(labels)} is unchecked: {why}" for why, labels in causes.items()]
    if need_one and found and not compared:
        raise InputError(f"the search would have nothing to go by, as {found[0]}")
    if ignored := [part.label for part in parts if part.limit == math.inf]:
        found.append(f"the budget ignores {some(ignored)}, so any error there passes")
    return found


def is_blind(check: Check, expected: Iterable[Tensors]) -> bool:
    """Whether its metric would overlook any error on these outputs."""
    return all(map(check.metric.blind, _values(check, expected)))


def _values(check: Check, expected: Iterable[Tensors]) -> Iterator[Array]:
    """What `check` compares, on the samples where that is anything."""
    parts = (np.atleast_1d(select(check, each[check.output])) for each in expected)
    return (part for part in parts if part.size)


def _are_probabilities(values: Iterator[Array]) -> bool:
    rows = next(values, np.zeros(1)).astype(np.float64)
    return bool(rows.min() >= 0 and np.allclose(rows.sum(-1), 1, atol=1e-2))
