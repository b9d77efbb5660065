"""The policies that the search can choose among, as one choice for each group of layers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from autotune.evaluate.engines.measurement import Measurement
from autotune.ir.groups import Group, Kind
from autotune.ir.layers import Layer, Layers, PrecisionMode
from autotune.precision.constraints import Constraints, first_groups
from autotune.precision.plan import Plan, format_for, make_plan
from autotune.probes.result import Sensitivity
from autotune.quantize.calibration.result import Calibrated
from autotune.rewrites import REWRITES
from autotune.rewrites.canonical import canonical_form, canonical_settings, without_canonical
from autotune.rewrites.multiply_windows import MULTIPLY_WINDOWS
from autotune.rewrites.rescale import RESCALE
from autotune.runtimes.capabilities import Capabilities
from autotune.spec.formats import FORMATS, FP16
from autotune.spec.policy import Options, Policy, Precision, exception_for, named_precisions
from autotune.spec.summary import FP16_FLAG
from autotune.spec.tensors import Array


class Stock(str, Enum):
    """The whole-model policies. FP16 has autotune's safeguards wherever the model needs any."""

    FLAG = FP16_FLAG
    FP16 = "fp16"
    TF32 = "fp32+tf32"
    FP32 = "fp32"


@dataclass(frozen=True)
class Point:
    choices: tuple[int, ...]
    """For each group, an index into the space's `formats`."""
    options: Options
    barriers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Place:
    """Where a measured policy lies. It may come from a run with other constraints."""

    point: Point
    permitted: bool
    stock: Stock | None
    other_form: bool
    """Whether its graph has other canonical rewrites, or other convolutions, than the point's."""


class Space:
    """The groups of layers and their formats. `allowed` is a boolean array by group and format."""

    def __init__(
        self,
        layers: Layers,
        groups: Iterable[Sequence[str]],
        constraints: Constraints,
        capabilities: Capabilities,
        base: Options,
        sensitivity: Sensitivity | None = None,
    ) -> None:
        self.layers = layers
        self.constraints = constraints
        self.base = base
        self._sensitivity = sensitivity
        self.capabilities, self.traits = capabilities, capabilities.traits
        self.calibrated = sensitivity.calibrated if sensitivity else Calibrated()
        known = self.calibrated.formats
        self.formats = tuple(f for f in FORMATS.values() if not f.quantum or f.name in known)
        self.index = {form.name: index for index, form in enumerate(self.formats)}
        self.is_quantised = np.array([bool(form.quantum) for form in self.formats])
        self.groups = [Group.of(layers, names) for names in groups]
        self.group_of = {la.node.name: i for i, g in enumerate(self.groups) for la in g.layers}
        self.is_product = np.array([g.kind is not Kind.POINTWISE for g in self.groups], bool)
        wished = *(constraints.precisions or capabilities.offered), *constraints.quantised
        self.offered = [n for n in dict.fromkeys(wished) if n in capabilities.formats_under(base)]
        self.allowed = np.zeros((len(self.groups), len(self.formats)), bool)
        for row, group in zip(self.allowed, self.groups, strict=True):
            pin = constraints.pins.get(group.name)
            row[[self._choice(group.layers[0], n) for n in ([pin] if pin else self.offered)]] = True
        self._places: dict[str, Place] = {}

    @cached_property
    def alternatives(self) -> list[Mapping[str, Any]]:
        """Return the changes of options that may make an engine faster."""
        return self.capabilities.alternatives_for(self.layers)

    @cached_property
    def early_alternatives(self) -> list[Mapping[str, Any]]:
        """Return those that are tried from the start. The others are each tried once, last."""
        early = {rewrite.name for rewrite in REWRITES.values() if rewrite.saves_kernels}
        return [change for change in self.alternatives if early & change.keys()]

    @cached_property
    def exported(self) -> Space:
        """Return the space of the graph as it was exported, in which the stock policies lie."""
        if self.multiplies_windows:
            return self.under(self.base.changed({MULTIPLY_WINDOWS.name: None})).exported
        return self.in_form({})

    @property
    def multiplies_windows(self) -> bool:
        """Return whether its policies write their wide convolutions as matrix products."""
        return bool(MULTIPLY_WINDOWS.settings_in(self.base))

    @cached_property
    def multipliable(self) -> Array:
        """Return, by group, whether it is a convolution that could be written as a product."""
        model, firsts = self.layers.model, (group.layers[0].node for group in self.groups)
        return np.array([MULTIPLY_WINDOWS.can_multiply(model, node) for node in firsts], bool)

    def has_wide_convolution(self, point: Point) -> bool:
        """Return whether multiplying windows would change the point's graph."""
        choices = np.array(point.choices, np.intp)[self.multipliable]
        return any(MULTIPLY_WINDOWS.replaces(self.formats[choice]) for choice in choices)

    def in_form(self, settings: Mapping[str, Any]) -> Space:
        """Return the space of the graph after other canonical rewrites."""
        layers = canonical_form(self.layers, settings)
        if layers is self.layers:
            return self
        groups, base = first_groups(layers, self.constraints), without_canonical(self.base)
        return Space(layers, groups, self.constraints, self.capabilities, base.changed(settings))

    def has_form_of(self, policy: Policy) -> bool:
        """Return whether `policy` names this space's layers, and not those of another form."""
        return canonical_settings(policy.options).keys() == canonical_settings(self.base).keys()

    def policy(self, point: Point, *, may_rescale: bool = True) -> Policy:
        """Return the shortest policy for `point`. Points that build the same get equal ones."""
        given = {
            layer.node.name: format_for(self.layers, layer, self.formats[choice].name)
            for group, choice in zip(self.groups, point.choices, strict=True)
            for layer in group.layers
        }
        default = _commonest(FORMATS[precision].plain for precision in given.values())
        operators, layers = self._exceptions(given, default)
        return Policy(
            default=default,
            operators=operators,
            layers=layers,
            barriers=point.barriers,
            options=self._options(point, may_rescale),
            calibration=self.calibrated.calibration(given),
        )

    def holds(self, policy: Policy) -> bool:
        """Return whether `policy` has this space's kind of typing and only its formats."""
        if policy.options.fp16_flag:
            return self.capabilities.fp16_flag
        known = not policy.calibration or self.index.keys() >= {*named_precisions(policy)}
        return known and policy.options.weakly_typed == self.base.weakly_typed

    def quantises(self, point: Point) -> bool:
        return bool(self.is_quantised[list(point.choices)].any())

    def needs_rescale(self, point: Point) -> bool:
        forms = (self.formats[choice] for choice in point.choices)
        return self._sensitivity is not None and self._sensitivity.needs_rescale(forms)

    def point(self, policy: Policy) -> Point:
        """Return the nearest point, where each group has what `policy` gives its first layer."""
        choices = tuple(
            self._choice(g.layers[0], exception_for(policy, g.name, g.operator) or policy.default)
            for g in self.groups
        )
        options = policy.options
        if options.fp16_flag:
            options = self.base.model_copy(update={"tf32": options.tf32})
        elif not self.has_form_of(policy):
            options = without_canonical(options).changed(canonical_settings(self.base))
        return Point(choices, options, policy.barriers)

    def as_built(self, point: Point, measured: Measurement) -> Point:
        """Return `point` with the types that the kernels really read, which decide the latency."""
        choices = list(point.choices)
        for name, read in measured.unrecognised.items():
            if name in self.group_of:
                choices[self.group_of[name]] = self.index[read]
        return replace(point, choices=tuple(choices))

    def place(self, measured: Measurement) -> Place:
        if measured.key not in self._places:
            self._places[measured.key] = self._place(measured.policy)
        return self._places[measured.key]

    def stock(self, policy: Policy) -> Stock | None:
        """Return the stock policy that builds the same as `policy`, if there is one."""
        options = policy.options
        if policy.barriers or options.optimization_level or options.build_route or options.rewrites:
            return None
        if options.fp16_flag:
            return Stock.FLAG
        plan, (fp16, fp32) = make_plan(self.layers.original, policy), self._uniform_plans
        if options.fusions != "all" or plan not in (fp16, fp32):
            return None
        return Stock.FP16 if plan == fp16 else Stock.TF32 if options.tf32 else Stock.FP32

    def uniform(
        self,
        products: Precision,
        rest: Precision,
        options: Options | None = None,
        among: Array | None = None,
    ) -> Point:
        """Return the point with one format for the products and one for the rest.

        A group that may not have its format takes the nearest one `among` those that it may.
        """
        ascending = list(range(len(self.formats)))
        choices = []
        among = self.allowed if among is None else among
        for group, allowed in zip(self.groups, among, strict=True):
            wish = self._choice(group.layers[0], rest if group.kind is Kind.POINTWISE else products)
            narrow = self.formats[wish].result == FP16
            others = ascending if narrow else [self.index["fp32"], *ascending[::-1]]
            order = [wish, *sorted(others, key=self.is_quantised.__getitem__)]
            choices.append(next(choice for choice in order if allowed[choice]))
        return Point(tuple(choices), options or self.base)

    @property
    def usual_options(self) -> Options:
        """Return the options that are most often the fastest."""
        layout = {"layout": "nhwc"} if {"layout": "nhwc"} in self.alternatives else {}
        return self.base.model_copy(update={"tf32": True, **layout})

    @property
    def flag_policy(self) -> Policy | None:
        """Return what `trtexec --fp16` builds, if the runtime has it and the user allows it."""
        if not self.capabilities.fp16_flag or self.constraints.pins or "fp16" not in self.offered:
            return None
        flagged = Options(tf32=self.capabilities.tf32, fp16_flag=True)
        options = flagged.with_profiles(self.base.all_profiles)
        return Policy(default="fp16", options=options)

    def under(self, base: Options) -> Space:
        """Return the same space with other base options."""
        groups = [[layer.node.name for layer in group.layers] for group in self.groups]
        return Space(
            self.layers, groups, self.constraints, self.capabilities, base, self._sensitivity
        )

    @cached_property
    def _uniform_plans(self) -> tuple[Plan, ...]:
        return tuple(
            make_plan(self.layers.original, Policy(default=name)) for name in ("fp16", "fp32")
        )

    def _exceptions(
        self, given: Mapping[str, Precision], default: Precision
    ) -> tuple[dict[str, Precision], dict[str, Precision]]:
        """Return the exceptions to `default`, by operator and by layer, that make `given`."""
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
        return operators, {n: exceptions[n] for n in self.layers.by_name if n in exceptions}

    def _options(self, point: Point, may_rescale: bool) -> Options:
        """Return the point's options, with TF32 and the rewrites as its formats need them."""
        products = {self.formats[c].name for c in np.array(point.choices, int)[self.is_product]}
        # Turning TF32 off does nothing for narrow products but bar some of cuDNN's fast kernels.
        wants_tf32 = point.options.tf32 or products <= {"fp16", "bf16", "int8", "fp8"}
        tf32 = wants_tf32 and bool(products) and self.capabilities.tf32
        rescale = RESCALE.settings_in(point.options)
        if self._sensitivity and self._sensitivity.rescale:
            rescale = (
                self._sensitivity.rescale if may_rescale and self.needs_rescale(point) else None
            )
        windows = self.multiplies_windows and self.has_wide_convolution(point)
        changes = {"tf32": tf32, "rescale": rescale, MULTIPLY_WINDOWS.name: windows}
        return point.options.changed(changes)

    def _place(self, policy: Policy) -> Place:
        """Return where `policy` lies. Only a stock policy may keep faulty convolutions."""
        point, stock = self.point(policy), self.stock(policy)
        multiplies = bool(MULTIPLY_WINDOWS.settings_in(policy.options))
        should_multiply = self.multiplies_windows and self.has_wide_convolution(point)
        is_safe = multiplies or not should_multiply or stock is not None
        other_form = not self.has_form_of(policy) or multiplies != should_multiply
        return Place(point, is_safe and self._permits(policy), stock, other_form)

    def _permits(self, policy: Policy) -> bool:
        """Return whether `policy` keeps to this run's constraints and capabilities."""
        limits = self.constraints
        if (policy.barriers and not limits.barriers) or self.capabilities.missing(policy):
            return False
        if policy.options.fp16_flag:  # it may count in fp16, and short samples would not show that
            return self.flag_policy is not None and not self.layers.exact
        if not self.has_form_of(policy) and not canonical_settings(policy.options):
            return self.exported._permits(policy)
        for name, layer in self.layers.by_name.items():
            pin, active = limits.pins.get(name), layer.mode is PrecisionMode.ACTIVE
            if layer.slots is None or not (pin or (limits.precisions and active)):
                continue
            asked = exception_for(policy, name, layer.node.op_type)
            if asked is None and not active:
                return False
            offer = {self._choice(layer, c) for c in ([pin] if pin else self.offered)}
            if self.index.get(format_for(self.layers, layer, asked or policy.default)) not in offer:
                return False
        return True

    def _choice(self, layer: Layer, asked: Precision) -> int:
        """Return the index of the format that `layer` gets when it is `asked` for one."""
        if FORMATS[asked].quantum and layer.node.name not in self.calibrated.formats.get(asked, ()):
            asked = FORMATS[asked].plain
        return self.index[format_for(self.layers, layer, asked)]


def as_array(points: Sequence[Point]) -> Array:
    """Return the choices by point and group."""
    return np.array([point.choices for point in points], np.intp).reshape(len(points), -1)


def lies_in(point: Point, allowed: Array) -> bool:
    return bool(allowed[np.arange(len(allowed)), list(point.choices)].all())


def narrowed(allowed: Array, forbidden: Array) -> Array:
    """Return `allowed` without what is `forbidden`, except where a group would have nothing."""
    left = allowed & ~forbidden
    return np.where(left.any(axis=1, keepdims=True), left, allowed)


def _commonest(precisions: Iterable[Precision]) -> Precision:
    counts = Counter(precisions)
    return max(FORMATS, key=lambda name: counts[name])
