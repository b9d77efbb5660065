"""The error that the user allows: a metric, and a limit for each output or slice of one."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from types import EllipsisType

from autotune.errors import InputError, some
from autotune.metrics import ABS, CUSTOM, TOP1, Metric, MetricSource, metric_for
from autotune.tensors import TensorSpec, is_float

MaxErr = float | str | Sequence[float | str] | Mapping[str, float]
Index = tuple[slice | int | EllipsisType, ...]

REST = "*"


@dataclass(frozen=True)
class Check:
    """One limit, on the elements of `output` that `index` selects and `excluded` does not."""

    label: str
    output: str
    limit: float
    exact: bool = False
    index: Index = (...,)
    excluded: tuple[Index, ...] = ()
    counted: bool = False
    """The error is the share of the values that differ, in place of the metric's."""


@dataclass(frozen=True)
class Budget:
    """`limits` is keyed by output name, by `name[slice]`, or by `*` for everything else.

    A `*` within a name stands for any text in the names of float outputs.
    """

    limits: Mapping[str, float]
    metric: Metric = ABS
    tie_tol: float | None = None

    @classmethod
    def parse(
        cls, max_err: MaxErr, metric: MetricSource = "abs", tie_tol: float | None = None
    ) -> Budget:
        """Accept a number, `NAME=VALUE` strings, or a mapping."""
        chosen = metric_for(metric)
        if tie_tol is not None and not (isinstance(tie_tol, Real) and 0 <= tie_tol < math.inf):
            raise InputError(f"--tie-tol must be a finite number, zero or more, not {tie_tol!r}")
        pairs: list[tuple[str, object]]
        if isinstance(max_err, Mapping):
            pairs = list(max_err.items())
        else:
            items = max_err if isinstance(max_err, list | tuple) else [max_err]
            pairs = [str(item).rpartition("=")[::2] for item in items]
        limits: dict[str, float] = {}
        for label, value in pairs:
            label = str(label).strip() or REST
            if label in limits:
                raise InputError(f"--max-err gives two limits for {label!r}")
            limits[label] = _limit(value)
        if not limits:
            raise InputError("a budget is needed, such as --max-err 1e-3")
        return cls(limits, chosen, tie_tol)

    def checks(self, outputs: Sequence[TensorSpec]) -> tuple[Check, ...]:
        """Give every element a limit. Integers and booleans must match, unless they are named."""
        limits = self._by_output(outputs)
        checks: list[Check] = []
        for spec in outputs:
            name, floating = spec.name, is_float(spec.dtype)
            if self.metric is TOP1 and floating and _has_one_score(spec):
                raise InputError(
                    f"top-1 agreement needs several scores in a row, and output {name!r} has "
                    f"shape {spec.shape}; use another --metric"
                )
            own = limits[name]
            whole = own.pop("", self.limits.get(REST) if floating else 0.0)
            slices = [self._check(spec, part, limit) for part, limit in own.items()]
            checks += slices
            if whole is not None:
                for check in slices:
                    _refuse_overrun(check, spec)
                checks.append(self._check(spec, "", whole, tuple(c.index for c in slices)))
            elif not slices:
                raise InputError(
                    f"output {name!r} has no budget; add --max-err {name}=VALUE, "
                    "or a bare --max-err VALUE for the rest"
                )
        return tuple(checks)

    def _by_output(self, outputs: Sequence[TensorSpec]) -> dict[str, dict[str, float]]:
        """By output and slice, which is empty for the whole. A name overrides any wildcard."""
        named: dict[str, dict[str, float]] = {spec.name: {} for spec in outputs}
        matched: dict[str, dict[str, float]] = {s.name: {} for s in outputs if is_float(s.dtype)}
        for label, limit in self.limits.items():
            if label == REST:
                continue
            match = None if label in named else re.fullmatch(r"(.+)(\[[^\[\]]*\])", label)
            name, part = match.groups() if match else (label, "")
            if name in named:
                named[name][part] = limit
                continue
            pattern = ".*".join(map(re.escape, name.split("*")))
            found = [own for other, own in matched.items() if re.fullmatch(pattern, other)]
            if not found:
                hint = "; a * matches only float outputs" if "*" in name else ""
                raise InputError(
                    f"--max-err names {name!r}, but the outputs are {some(named)}{hint}"
                )
            for own in found:
                own[part] = min(limit, own.get(part, limit))
        return {name: matched.get(name, {}) | own for name, own in named.items()}

    def _check(
        self, spec: TensorSpec, part: str, limit: float, excluded: tuple[Index, ...] = ()
    ) -> Check:
        label, kind = spec.name + part, spec.dtype.kind
        index = _index(label, part) if part else (...,)
        if is_float(spec.dtype) or not limit:
            return Check(label, spec.name, limit, not is_float(spec.dtype), index, excluded)
        if kind not in "biu":
            raise InputError(f"output {spec.name!r} is {spec.dtype} and must match exactly")
        counted = self.metric is TOP1 or (kind == "b" and self.metric.name != CUSTOM)
        return Check(label, spec.name, limit, False, index, excluded, counted)


def _refuse_overrun(check: Check, spec: TensorSpec) -> None:
    """A slice on the wrong axis can take the whole output, and leave the other limit nothing."""
    index, shape = check.index, spec.shape or ()
    if ... in index:
        at = index.index(...)
        index = (*index[:at], *[slice(None)] * (len(shape) - len(index) + 1), *index[at + 1 :])
    overruns = False
    for part, size in zip(index, shape, strict=False):
        if not isinstance(part, slice) or part.step is not None:
            return
        if isinstance(size, int) and len(range(size)[part]) == size:
            overruns |= max(part.stop or 0, -(part.start or 0)) > size
        elif part != slice(None):
            return
    if overruns:
        raise InputError(
            f"--max-err {check.label!r} runs past its axis in shape {spec.shape} and takes the "
            "whole output, so the limit on the rest would check nothing; is it on the right axis?"
        )


def _has_one_score(spec: TensorSpec) -> bool:
    return spec.shape is not None and all(size == 1 for size in spec.shape[1:] or spec.shape)


def _limit(value: object) -> float:
    try:
        limit = float(str(value))
    except ValueError:
        raise InputError(
            f"--max-err takes a number such as 1e-3, or OUTPUT=NUMBER, not {value!r}"
        ) from None
    if not 0 <= limit < math.inf:
        raise InputError(f"--max-err must be a finite number, zero or more, not {value}")
    return limit


def _index(label: str, part: str) -> Index:
    try:
        return tuple(_axis(text.strip()) for text in part[1:-1].split(","))
    except (ValueError, TypeError):
        raise InputError(f"{label!r} is not a slice; write it like 'output0[:,:4]'") from None


def _axis(text: str) -> slice | int | EllipsisType:
    if text == "...":
        return ...
    if ":" not in text:
        return int(text)
    return slice(*(int(bound) if bound.strip() else None for bound in text.split(":")))
