"""A roofline guess at each choice's time: simulation's ranking, and a GPU search's first belief."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from autotune.formats import BF16, FORMATS, FP16, FP32, Format
from autotune.graph.groups import links
from autotune.search.space import CHOICES, Group, Point, Space, as_array
from autotune.sensitivity.result import Sensitivity
from autotune.tensors import Array

# Per millisecond on a large GPU. Only the ratios matter.
_MULTIPLY_ADDS = {"narrow": 2e11, "tf32": 7e10, "fp32": 2e10}
_BYTES = 2.5e9
_LAUNCH_MS = 2e-3

_TYPES = (FP16, BF16, FP32)
WRITES = np.array([_TYPES.index(FORMATS[choice].result) for choice in CHOICES])
READS = np.array(
    [2 if FORMATS[c].reads_fp32(0) else _TYPES.index(FORMATS[c].result) for c in CHOICES]
)
"""For each choice, the position in (fp16, bf16, fp32) of the type that it writes and reads."""


class Costs:
    """Group number len(groups) stands for the model's fp32 surroundings.

    Groups of one class have the same operators and sizes, so they share what is learned.
    """

    def __init__(self, space: Space, found: Sensitivity) -> None:
        self._found = found
        self._launch = 0.0 if space.backend == "simulate" else _LAUNCH_MS
        self._fuses = space.backend != "onnxruntime"
        shape = len(space.groups), len(CHOICES)
        self.groups = {
            tf32: np.array(
                [[self._time(g, FORMATS[choice], tf32) for choice in CHOICES] for g in space.groups]
            ).reshape(shape)
            for tf32 in (False, True)
        }
        keys: dict[object, int] = {}
        self.classes = np.array(
            [keys.setdefault(self._class(g), len(keys)) for g in space.groups], np.intp
        )
        self.class_count = len(keys)

        outside = len(space.groups)
        index = space.group_of
        edges = {
            (index.get(link.source, outside), index.get(link.target, outside), link.tensor)
            for link in links(space.layers)
        }
        edges_in_order = sorted(edge for edge in edges if edge[0] != edge[1])
        sharers = Counter(tensor for _, _, tensor in edges_in_order)
        self.sources, self.targets = (
            np.array([edge[end] for edge in edges_in_order], np.intp) for end in (0, 1)
        )
        sizes = np.array([found.elements.get(tensor, 0) for _, _, tensor in edges_in_order])
        shares = np.array([1 / sharers[tensor] for _, _, tensor in edges_in_order])
        fused = 0.15 if self._fuses else 1.0
        self.casts = (6 * sizes / _BYTES + self._launch) * shares * fused
        if space.backend == "simulate":  # the caller could as well pass fp16
            self.casts *= (self.sources < outside) & (self.targets < outside)

    def cast_types(self, choices: Array) -> tuple[Array, Array]:
        """For each row of `choices` and each link, the types on its two sides."""
        outside = np.full((len(choices), 1), CHOICES.index("fp32"))
        padded = np.hstack([choices, outside])
        return WRITES[padded[:, self.sources]], READS[padded[:, self.targets]]

    def total(self, point: Point) -> float:
        choices = as_array([point])
        written, read = self.cast_types(choices)
        groups = self.groups[point.options.tf32][np.arange(choices.shape[1]), choices[0]]
        total = groups.sum() + (self.casts * (written != read)[0]).sum()
        return float(total + 1e-12) * (1 + 0.01 * len(point.barriers))

    def _class(self, group: Group) -> object:
        times = (self._time(group, FORMATS[choice], True) for choice in ("fp16", "fp32"))
        return group.kind, group.operator, *(round(2 * math.log2(t + 1e-12)) for t in times)

    def _time(self, group: Group, form: Format, tf32: bool) -> float:
        elements = self._found.elements
        width = 4 if form.result == FP32 else 2
        total = 0.0
        inside = {name for layer in group.layers for name in layer.float_outputs}
        for layer in group.layers:
            sizes = [elements[name] for name in layer.float_inputs]
            written = sum(elements[name] for name in layer.float_outputs)
            if not layer.is_product:
                moved = written + sum(sizes)
                if self._fuses:
                    read = [elements[n] for n in layer.float_inputs if n not in inside]
                    moved = sum(read) + written * (layer is group.layers[-1])
                total += moved * width / _BYTES + self._launch / len(group.layers)
                continue
            work = written * self._found.depths[layer.node.name]
            kernels = [(k.data_type, len(k.terms), k.result) for k in form.products]
            for data_type, terms, result in kernels or [(form.result, 1, form.result)]:
                unit = "narrow" if data_type != FP32 else "tf32" if tf32 else "fp32"
                size = 4 if data_type == FP32 else 2
                moved = terms * size * sum(sizes[:2]) + written * (4 if result == FP32 else 2)
                total += terms * work / _MULTIPLY_ADDS[unit] + moved / _BYTES + self._launch
                if terms > 1:  # splitting and joining the operands that are not weights
                    split = sizes[0] if group.kind == "weighted" else sum(sizes[:2])
                    passes = terms * size + (4 if self._fuses else 24 if form.splits(0) else 8)
                    total += split * passes / _BYTES + self._launch
            total += max(len(kernels) - 1, 0) * (10 * written / _BYTES + self._launch)
        return total * (1.02 if form.result == BF16 else 1.0)
