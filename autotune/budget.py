"""The error that the user allows: a metric, and a limit for each output or slice of one."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from types import EllipsisType

from autotune.errors import InputError, some
from autotune.metrics import ABS, TOP1, Metric, MetricSource, metric_for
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


@dataclass(frozen=True)
class Budget:
    """`limits` is keyed by output name, by `name[slice]`, or by `*` for everything else."""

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
        """Give every element of every output a limit. Integers and booleans must match."""
        specs = {spec.name: spec for spec in outputs}
        sliced: dict[str, list[Check]] = {name: [] for name in specs}
        for label, limit in self.limits.items():
            if label == REST:
                continue
            name, index = (label, None) if label in specs else _split_slice(label)
            if name not in specs:
                raise InputError(f"--max-err names {name!r}, but the outputs are {some(specs)}")
            if not is_float(specs[name].dtype):
                raise InputError(
                    f"output {name!r} is {specs[name].dtype} and must match exactly, so it takes "
                    "no --max-err; for indices see --tie-tol"
                )
            if index is not None:
                sliced[name].append(Check(label, name, limit, index=index))
        checks: list[Check] = []
        for name, spec in specs.items():
            if self.metric is TOP1 and is_float(spec.dtype) and _has_one_score(spec):
                raise InputError(
                    f"top-1 agreement needs several scores in a row, and output {name!r} has "
                    f"shape {spec.shape}; use another --metric"
                )
            checks += sliced[name]
            whole = self.limits.get(name, self.limits.get(REST))
            if not is_float(spec.dtype):
                checks.append(Check(name, name, 0.0, exact=True))
            elif whole is not None:
                excluded = tuple(check.index for check in sliced[name])
                checks.append(Check(name, name, whole, excluded=excluded))
            elif not sliced[name]:
                raise InputError(
                    f"output {name!r} has no budget; add --max-err {name}=VALUE, "
                    "or a bare --max-err VALUE for the rest"
                )
        return tuple(checks)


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


def _split_slice(label: str) -> tuple[str, Index | None]:
    match = re.fullmatch(r"(.+)\[([^\[\]]*)\]", label)
    if match is None:
        return label, None
    try:
        return match[1], tuple(_axis(part.strip()) for part in match[2].split(","))
    except (ValueError, TypeError):
        raise InputError(f"{label!r} is not a slice; write it like 'output0[:,:4]'") from None


def _axis(text: str) -> slice | int | EllipsisType:
    if text == "...":
        return ...
    if ":" not in text:
        return int(text)
    return slice(*(int(bound) if bound.strip() else None for bound in text.split(":")))
