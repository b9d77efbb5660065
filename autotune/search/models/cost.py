"""A roofline estimate of each choice's time: the prior on a GPU, and the ranking in simulation."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from autotune.formats import BF16, FP16, FP32, Format
from autotune.graph.groups import links
from autotune.search.space import Group, Kind, Point, Space, as_array
from autotune.sensitivity.result import Sensitivity
from autotune.tensors import Array

# Per millisecond on a large GPU. Only the ratios matter.
_NARROW_MULTIPLY_ADDS, _TF32_MULTIPLY_ADDS, _FP32_MULTIPLY_ADDS = 2e11, 7e10, 2e10
_BYTES = 2.5e9
_FUSED_CAST = 0.15  # of the time of a Cast that is a kernel of its own
_TIE_BREAK = 0.01  # against bf16 and barriers, where they would cost the same


class Costs:
    """Arrays of times in milliseconds, before anything is measured.

    `groups[tf32]` is by group and format, and `casts` by link: from `sources` to `targets`, in
    which group number len(groups) stands for the model's fp32 surroundings. `writes` and `reads`
    give each format's tensor types as indices into `types`. Groups of one class have the same
    operators and sizes, so they share what is learned.
    """

    def __init__(self, space: Space, found: Sensitivity) -> None:
        self._found, self._fuses = found, space.traits.fuses
        self._launch = space.traits.launch_ms
        self.fp32 = space.index["fp32"]
        self.types = list(dict.fromkeys(each.result for each in space.formats))
        self.writes = np.array([self.types.index(each.result) for each in space.formats])
        self.reads = np.array([self.types.index(_read_type(each)) for each in space.formats])
        self.groups = {
            tf32: np.array(
                [[self._time(g, each, tf32) for each in space.formats] for g in space.groups]
            ).reshape(space.allowed.shape)
            for tf32 in (False, True)
        }
        plain = self.groups[True][:, [space.index["fp16"], self.fp32]]
        keys: dict[object, int] = {}
        classes = [
            keys.setdefault(
                (g.kind, g.operator, *(round(2 * math.log2(t)) for t in times)), len(keys)
            )
            for g, times in zip(space.groups, plain + 1e-12, strict=True)
        ]
        self.classes = np.array(classes, np.intp)
        self.kinds = list({c: g.kind for c, g in zip(classes, space.groups, strict=True)}.values())

        outside, index = len(space.groups), space.group_of
        ends = {
            (index.get(link.source, outside), index.get(link.target, outside), link.tensor)
            for link in links(space.layers)
        }
        edges = sorted(edge for edge in ends if edge[0] != edge[1])
        self.sources, self.targets = (np.array([e[end] for e in edges], np.intp) for end in (0, 1))
        readers = Counter(tensor for _, _, tensor in edges)
        alone = [
            (6 * found.elements.get(t, 0) / _BYTES + self._launch) / readers[t] for *_, t in edges
        ]
        self.casts = np.array(alone) * (_FUSED_CAST if self._fuses else 1.0)
        if not space.traits.timed:  # the caller could as well pass fp16
            self.casts *= (self.sources < outside) & (self.targets < outside)
        self.unit = 1 / self._total(space.uniform("fp16", "fp16", space.usual_options))
        """The factor that makes a time relative to fp16's."""

    def relative(self, point: Point) -> float:
        return self._total(point) * self.unit

    def cast_types(self, choices: Array) -> tuple[Array, Array]:
        """For each row of `choices` and each link, the types on its two sides."""
        padded = np.hstack([choices, np.full((len(choices), 1), self.fp32)])
        return self.writes[padded[:, self.sources]], self.reads[padded[:, self.targets]]

    def _total(self, point: Point) -> float:
        choices = as_array([point])
        written, read = self.cast_types(choices)
        groups = self.groups[point.options.tf32][np.arange(choices.shape[1]), choices[0]]
        total = groups.sum() + (self.casts * (written != read)[0]).sum()
        return float(total + 1e-12) * (1 + _TIE_BREAK * len(point.barriers))

    def _time(self, group: Group, form: Format, tf32: bool) -> float:
        elements = self._found.elements
        inside = {name for layer in group.layers for name in layer.float_outputs}
        total = 0.0
        for layer in group.layers:
            sizes = [elements[name] for name in layer.float_inputs]
            written = sum(elements[name] for name in layer.float_outputs)
            if layer.is_product:
                work = written * self._found.depths[layer.node.name]
                split = sizes[0] if group.kind is Kind.WEIGHTED else sum(sizes[:2])
                total += self._product_time(form, tf32, work, sum(sizes[:2]), split, written)
                continue
            moved = written + sum(sizes)
            if self._fuses:
                moved = sum(elements[n] for n in layer.float_inputs if n not in inside)
                moved += written if layer is group.layers[-1] else 0
            total += moved * _width(form.result) / _BYTES + self._launch / len(group.layers)
        return total * (1 + 2 * _TIE_BREAK if form.result == BF16 else 1)

    def _product_time(
        self, form: Format, tf32: bool, work: int, read: int, split: int, written: int
    ) -> float:
        """`split` counts the elements that are not weights, which must be split on every run."""
        kernels = [(p.data_type, len(p.terms), p.result) for p in form.products]
        wide_rate = _TF32_MULTIPLY_ADDS if tf32 else _FP32_MULTIPLY_ADDS
        # To split an element, unfused kernels move it several times over.
        splitting = 4 if self._fuses else 24 if form.splits(0) else 8
        total = max(len(kernels) - 1, 0) * (10 * written / _BYTES + self._launch)  # their sum
        for data_type, terms, result in kernels or [(form.result, 1, form.result)]:
            rate = wide_rate if data_type == FP32 else _NARROW_MULTIPLY_ADDS
            moved = terms * _width(data_type) * read + _width(result) * written
            total += terms * work / rate + moved / _BYTES + self._launch
            if terms > 1:
                total += split * (terms * _width(data_type) + splitting) / _BYTES + self._launch
        return total


def _read_type(form: Format) -> int:
    return FP32 if form.reads_fp32(0) else FP16 if form.products else form.result


def _width(data_type: int) -> int:
    return 4 if data_type == FP32 else 2
