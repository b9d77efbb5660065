"""The policies that the search can choose among, as one choice for each group of layers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autotune.backends.capabilities import Capabilities
from autotune.formats import FORMATS, FP16, FP32
from autotune.graph.groups import group, has_weights
from autotune.graph.layers import Layer, Layers, Role
from autotune.policy import Options, Policy, Precision, exception_for
from autotune.precision.plan import format_for
from autotune.search.constraints import Constraints
from autotune.tensors import Array

CHOICES: tuple[Precision, ...] = tuple(FORMATS)
PLAIN: tuple[Precision, ...] = ("fp16", "bf16", "fp32")
STOCK = ("fp16", "fp32+tf32", "fp32")
"""The labels of the whole-model policies that any converter offers."""

# Slow, but the one accurate convolution left where fp32 kernels are unstable.
_FOR_CONVOLUTIONS: Precision = "compensated_acc32"
# Slower than what is offered, and a little more accurate.
_FINER_BY_BACKEND: dict[str, Precision] = {"tensorrt": "compensated"}

NEEDS_TF32 = np.array([any(k.data_type == FP32 for k in FORMATS[c].products) for c in CHOICES])
"""Without TF32 these forms are only a slower fp32."""


@dataclass(frozen=True)
class Point:
    choices: tuple[int, ...]
    options: Options
    barriers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Group:
    layers: tuple[Layer, ...]
    kind: str
    """`weighted` for a product with a weight, `attention` for other products, or `pointwise`."""

    @property
    def lead(self) -> Layer:
        return self.layers[0]

    @property
    def name(self) -> str:
        return self.lead.node.name

    @property
    def operator(self) -> str:
        return self.lead.node.op_type


def first_groups(layers: Layers, constraints: Constraints) -> list[list[str]]:
    """A pinned layer stands alone."""
    groups = []
    for names in group(layers):
        groups += [[name] for name in names if name in constraints.pins]
        groups += [free] if (free := [n for n in names if n not in constraints.pins]) else []
    return groups


class Space:
    def __init__(
        self,
        layers: Layers,
        groups: Iterable[Sequence[str]],
        constraints: Constraints,
        backend: str,
        base: Options,
        capabilities: Capabilities,
    ) -> None:
        self.layers, self.constraints, self.backend = layers, constraints, backend
        self.groups = [_group(layers, names) for names in groups]
        self.group_of = {la.node.name: i for i, g in enumerate(self.groups) for la in g.layers}
        self.base = base
        convolves = any(g.operator.startswith("Conv") for g in self.groups)
        self.capabilities, self.formats = capabilities, capabilities.formats_under(base)
        self.alternatives = [a for a in capabilities.alternatives if convolves or "layout" not in a]
        offered = constraints.precisions or capabilities.offered
        self.offered = tuple(name for name in offered if name in self.formats)
        self.allowed = np.zeros((len(self.groups), len(CHOICES)), bool)
        for row, each in zip(self.allowed, self.groups, strict=True):
            pin = constraints.pins.get(each.name)
            for asked in [pin] if pin else self.offered:
                by_user = pin or constraints.precisions
                if by_user or asked != _FOR_CONVOLUTIONS or each.operator == "Conv":
                    row[CHOICES.index(self._given(each, asked))] = True
        self.is_product = np.array([g.kind != "pointwise" for g in self.groups], bool)

    def policy(self, point: Point) -> Policy:
        """The shortest way to write `point`. Points that build the same get the same policy."""
        given = {
            layer.node.name: format_for(self.layers, layer, CHOICES[choice])
            for each, choice in zip(self.groups, point.choices, strict=True)
            for layer in each.layers
        }
        default = _commonest(FORMATS[precision].plain for precision in given.values())
        by_operator = defaultdict(list)
        for layer in self.layers.active:
            by_operator[layer.node.op_type].append(layer)
        operators: dict[str, Precision] = {}
        exceptions = {n: pin for n, pin in self.constraints.pins.items() if n not in given}
        for operator, layers in sorted(by_operator.items()):
            usual = _commonest(given[layer.node.name] for layer in layers)
            if len(layers) > 1 and usual != format_for(self.layers, layers[0], default):
                operators[operator] = usual
            for layer in layers:
                implied = format_for(self.layers, layer, operators.get(operator, default))
                if given[layer.node.name] != implied:
                    exceptions[layer.node.name] = given[layer.node.name]
        products = {CHOICES[c] for c, p in zip(point.choices, self.is_product, strict=True) if p}
        # Turning TF32 off does nothing for narrow products but bar some of cuDNN's fast kernels.
        tf32 = self.capabilities.tf32 and bool(products)
        tf32 = tf32 and (point.options.tf32 or products <= {"fp16", "bf16"})
        return Policy(
            default=default,
            operators=operators,
            layers={name: exceptions[name] for name in self.layers.by_name if name in exceptions},
            barriers=point.barriers,
            options=point.options.model_copy(update={"tf32": tf32}),
        )

    def point(self, policy: Policy) -> Point:
        """The nearest point: each group gets what `policy` gives its first layer."""
        asked = (exception_for(policy, g.name, g.operator) or policy.default for g in self.groups)
        choices = (
            CHOICES.index(self._given(g, a)) for g, a in zip(self.groups, asked, strict=True)
        )
        return Point(tuple(choices), policy.options, policy.barriers)

    def permits(self, policy: Policy) -> bool:
        """Whether `policy`, which may come from another run, keeps to this one's constraints."""
        limits = self.constraints
        if policy.barriers and not limits.barriers:
            return False
        for name, layer in self.layers.by_name.items():
            asked = exception_for(policy, name, layer.node.op_type)
            pin = limits.pins.get(name)
            if layer.slots is None or not (
                pin or (limits.precisions and layer.role is Role.ACTIVE)
            ):
                continue
            if asked is None and layer.role is not Role.ACTIVE:
                return False
            choices = {format_for(self.layers, layer, c) for c in ([pin] if pin else self.offered)}
            if format_for(self.layers, layer, asked or policy.default) not in choices:
                return False
        return True

    def whole(self, products: Precision, rest: Precision, **options: Any) -> Point:
        """The same choice everywhere, or the nearest that a group is allowed."""
        choices = []
        for each, allowed, is_product in zip(
            self.groups, self.allowed, self.is_product, strict=True
        ):
            wish = self._given(each, products if is_product else rest)
            narrow = FORMATS[wish].result == FP16
            order = [wish, *(CHOICES if narrow else ("fp32", *reversed(CHOICES)))]
            choices.append(next(i for i in map(CHOICES.index, order) if allowed[i]))
        return Point(tuple(choices), self.base.model_copy(update=options))

    def within(self, point: Point, usable: Array) -> Point:
        """`point` with fp32, if that is allowed, for each group whose choice is not `usable`."""
        fp32 = CHOICES.index("fp32")
        choices = tuple(
            c if usable[g, c] or not self.allowed[g, fp32] else fp32
            for g, c in enumerate(point.choices)
        )
        return replace(point, choices=choices)

    def seeds(self) -> list[tuple[str, Point]]:
        """fp16 first, and a candidate that is likely to pass next."""
        nhwc = {"layout": "nhwc"} if {"layout": "nhwc"} in self.alternatives else {}
        seeds = [
            ("fp16", self.whole("fp16", "fp16", tf32=True, **nhwc)),
            ("fp32", self.whole("fp32", "fp32")),
            ("fp32+tf32", self.whole("fp32", "fp32", tf32=True, **nhwc)),
            ("products fp16", self.whole("fp16", "fp32", tf32=True, **nhwc)),
        ]
        forms = [form for form in self.offered if form not in PLAIN]
        for form in forms[-1:]:
            seeds.append((f"products {form}", self.whole(form, "fp32", tf32=True, **nhwc)))
        if "fp16_acc32" in forms:
            seeds += self._accumulating(seeds[3][1])
        if nhwc:
            seeds.append(("fp16", self.whole("fp16", "fp16", tf32=True)))
            seeds.append(("fp32", self.whole("fp32", "fp32", **nhwc)))
        return seeds

    def finer(self, point: Point) -> Point:
        """`point` with its compensated products in the back end's finest form, for a near miss."""
        form = None if self.constraints.precisions else _FINER_BY_BACKEND.get(self.backend)
        choices = list(point.choices)
        for g, each in enumerate(self.groups):
            splits = FORMATS[CHOICES[choices[g]]].splits(0)
            if form in self.formats and splits and each.name not in self.constraints.pins:
                choices[g] = CHOICES.index(self._given(each, form))
        return replace(point, choices=tuple(choices))

    def _accumulating(self, narrow: Point) -> list[tuple[str, Point]]:
        """Convolutions get a build of their own, so that a wrong result tells which kind it is."""
        wide = self.whole("fp16_acc32", "fp32").choices
        seeds = []
        for kind, convolves in (("products", False), ("convolutions", True)):
            pairs = zip(self.groups, narrow.choices, wide, strict=True)
            choices = tuple(w if (g.operator == "Conv") == convolves else n for g, n, w in pairs)
            seeds.append((f"{kind} fp16_acc32", Point(choices, narrow.options)))
        return seeds

    def _given(self, each: Group, asked: Precision) -> Precision:
        return format_for(self.layers, each.lead, asked)


def as_array(points: Sequence[Point]) -> Array:
    return np.array([point.choices for point in points], np.intp).reshape(len(points), -1)


def _group(layers: Layers, names: Sequence[str]) -> Group:
    members = tuple(layers.by_name[name] for name in names)
    if not members[0].is_product:
        return Group(members, "pointwise")
    return Group(members, "weighted" if has_weights(layers, members[0]) else "attention")


def _commonest(precisions: Iterable[Precision]) -> Precision:
    counts = Counter(precisions)
    return max(CHOICES, key=lambda choice: counts[choice])
