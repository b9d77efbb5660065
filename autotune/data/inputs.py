"""The user's data as samples: cut into batches, converted, and checked against the model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from autotune.data import limits
from autotune.data.axes import axis_name, batch_axis, disagreement, fits, show
from autotune.data.convert import convert
from autotune.data.formats import LOADER_ADVICE
from autotune.data.sources import Data, Reader, Record
from autotune.errors import InputError
from autotune.policy import ShapeRange
from autotune.tensors import Array, Shape, Tensors, TensorSpec, is_float, shapes_of


def load_batches(
    data: Data, inputs: Sequence[TensorSpec], profile: Mapping[str, ShapeRange]
) -> tuple[list[Tensors], list[Fraction]]:
    """Read `data` as samples of exactly the model's types. Raises InputError.

    With them comes the share of each one's rows that were not repeated to fill it.
    `profile` holds only the ranges that the user chose. An input given once beside stacked
    others is the same array in each of their samples.
    """
    records = Reader(inputs, "input").read(data)
    allowance = limits.Allowance(limits.MAX_INPUT_BYTES)
    samples: list[Tensors] = []
    own: list[Fraction] = []
    records.reverse()
    while records:
        # Popping frees each array as soon as its conversion exists.
        record = records.pop()
        cut, shares = _cut(record, inputs, profile, allowance, len(samples))
        samples += cut
        own += shares
    return samples, own


def _cut(
    record: Record,
    inputs: Sequence[TensorSpec],
    profile: Mapping[str, ShapeRange],
    allowance: limits.Allowance,
    earlier: int,
) -> tuple[list[Tensors], list[Fraction]]:
    stacks = {
        spec.name: _as_stack(record.tensors[spec.name], spec, profile.get(spec.name))
        for spec in inputs
    }
    batches = _batches(stacks, inputs, profile, may_be_short=earlier > 0)
    pieces: dict[str, list[Array]] = {}
    for spec in inputs:
        where = f"{record.where}: input {spec.name!r}"
        found, stack, batch = record.tensors[spec.name], stacks[spec.name], batches.get(spec.name)
        if len(stack) == 0 or not any(array.size for array in stacks.values()):
            raise InputError(f"{where}: expected values, found an empty {show(found.shape)} array")
        _check_pixels(found, spec, where)
        shape = stack.shape[1:] if batch is None else (batch, *stack.shape[2:])
        _check_shape(shape, found.shape, spec, profile.get(spec.name), where)
        count = len(stack) * (1 if batch is None else math.ceil(stack.shape[1] / batch))
        limits.check_count(earlier + count, where)
        allowance.spend(count * math.prod(shape) * spec.dtype.itemsize, where)
        _check_nan(found, where)
        stack = convert(stack, spec.dtype, where)
        if batch is not None and stack.shape[1] % batch:
            stack = stack.take(range(count // len(stack) * batch), axis=1, mode="wrap")
        stack = stack.reshape(count, *shape)
        pieces[spec.name] = [stack[index, ...] for index in range(count)]
    count = _common_count(
        record, pieces, {name: stacks[name].shape[1] for name in batches}, batches
    )
    samples = [
        {name: arrays[index % len(arrays)] for name, arrays in pieces.items()}
        for index in range(count)
    ]
    if fault := disagreement(inputs, shapes_of(samples[0])):
        raise InputError(f"{record.where}: {fault}")
    own = [Fraction(1)] * count
    for name, batch in batches.items():
        whole, left = divmod(stacks[name].shape[1], batch)
        for index in range(whole, count, whole + 1) if left else ():
            own[index] = Fraction(left, batch)
    return samples, own


def _as_stack(array: Array, spec: TensorSpec, span: ShapeRange | None) -> Array:
    """The array with a leading axis that counts samples."""
    declared = span.opt if span else spec.shape
    if declared is not None and array.ndim == len(declared) + 1:
        return array
    return array.reshape(1, 1) if declared == (1,) and array.ndim == 0 else array[None]


def _batches(
    stacks: Tensors,
    inputs: Sequence[TensorSpec],
    profile: Mapping[str, ShapeRange],
    may_be_short: bool,
) -> dict[str, int]:
    """The batch size for each input whose rows must be cut up or filled out.

    Too few rows are a data set's last batch if samples came before, and else a wrong shape.
    """
    batches: dict[str, int] = {}
    rows = {name: stack.shape[1] for name, stack in stacks.items() if stack.ndim > 1}
    batched = [spec for spec in inputs if rows.get(spec.name) and batch_axis(spec) == 0]
    for spec in batched:
        span = profile.get(spec.name)
        if spec.shape and isinstance(spec.shape[0], int):
            low = batch = high = spec.shape[0]
        elif span and span.opt:
            low, batch, high = span.min[0], span.opt[0], span.max[0]
        else:
            continue
        if batch and (rows[spec.name] > high or (rows[spec.name] < low and may_be_short)):
            batches[spec.name] = batch
    leaders = [spec for spec in batched if spec.name in batches]
    for spec in batched:
        if spec.name in batches or (spec.shape and isinstance(spec.shape[0], int)):
            continue
        for leader in leaders:
            names = {axis_name(spec, 0), axis_name(leader, 0)} - {None}
            if rows[spec.name] == rows[leader.name] and len(names) < 2:
                batches.setdefault(spec.name, batches[leader.name])
    # Odd rows in one input, while the main one or its like is whole, are a wrong shape.
    rank = max((stacks[name].ndim for name in batches), default=0)
    whole = [name for name in rows if name not in batches]
    return {
        name: batch
        for name, batch in batches.items()
        if rows[name] % batch == 0
        or not any(rows[other] == batch or rank == 2 < stacks[other].ndim for other in whole)
    }


def _common_count(
    record: Record,
    pieces: Mapping[str, list[Array]],
    rows: Mapping[str, int],
    batches: Mapping[str, int],
) -> int:
    if not pieces:
        return 1
    first = max(pieces, key=lambda name: len(pieces[name]))
    count = len(pieces[first])
    rows_by_batch: dict[int, str] = {}
    for name, arrays in pieces.items():
        other = rows_by_batch.setdefault(batches[name], name) if name in batches else name
        if len(arrays) not in (1, count):
            expected, found, other = f"{count} samples", len(arrays), first
        elif rows.get(name) != rows.get(other):
            expected, found = f"{rows[other]} rows", rows[name]
        else:
            continue
        raise InputError(
            f"{record.where}: input {name!r}: expected {expected}, as in input {other!r}, found "
            f"{found} in shape {show(record.tensors[name].shape)}"
        )
    return count


def _check_shape(
    shape: Shape, found: Shape, spec: TensorSpec, span: ShapeRange | None, where: str
) -> None:
    if not fits(shape, spec.shape):
        advice = ""
        if fits((1, *found), spec.shape):
            advice = "; add the batch axis with array[None]"
        elif len(shape) == 4 and any(
            fits(tuple(shape[axis] for axis in order), spec.shape)
            for order in ((0, 3, 1, 2), (0, 2, 3, 1))
        ):
            advice = "; the channel axis seems to be at the other end"
        raise InputError(
            f"{where}: expected shape {show(spec.shape)} or a stack of these, found "
            f"{show(found)}{advice}"
        )
    if span and not (
        len(shape) == len(span.min)
        and all(a <= n <= b for a, n, b in zip(span.min, shape, span.max, strict=True))
    ):
        raise InputError(
            f"{where}: expected a shape within the profile, {show(span.min)} to "
            f"{show(span.max)}, found {show(found)}; see --min-shapes and --max-shapes"
        )


def _check_pixels(array: Array, spec: TensorSpec, where: str) -> None:
    if array.dtype == np.uint8 and is_float(spec.dtype) and array.max(initial=0) > 1:
        raise InputError(f"{where}: expected {spec.dtype}, found uint8; {LOADER_ADVICE}")


def _check_nan(array: Array, where: str) -> None:
    if is_float(array.dtype) and (nans := np.isnan(array)).any():
        first = np.unravel_index(nans.argmax(), array.shape)
        raise InputError(
            f"{where}: expected numbers, found NaN at {show([int(i) for i in first])} "
            f"({np.count_nonzero(nans):,} in all)"
        )
