"""Applying a policy: the one place where a mixed-precision graph is written."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from autotune.ir.extreme_constants import attribute_magnitudes
from autotune.ir.layers import Layers, PrecisionMode
from autotune.ir.model import Model
from autotune.ir.schema import RECURRENT
from autotune.ir.weights import saturate
from autotune.precision.plan import Plan, make_plan
from autotune.precision.products import write_product
from autotune.precision.retyping import RetypingWriter
from autotune.quantize.qdq.insertion import Quantisers
from autotune.quantize.qdq.preparation import with_qdq_opset, with_smoothing
from autotune.rewrites import Draft, Rewrite, Stage, rewrites_of
from autotune.rewrites.axis_names import with_true_axis_names
from autotune.rewrites.canonical import layers_under
from autotune.rewrites.lowering.passes import write_out
from autotune.spec.errors import InputError, some
from autotune.spec.formats import BF16, FORMATS, FP16, FP32, INT8, NARROW
from autotune.spec.notices import Caution, Notice
from autotune.spec.policy import Calibration, Policy
from autotune.spec.profiles import shapes_at
from autotune.spec.tensors import Shape


@dataclass(frozen=True)
class WrittenGraph:
    """A mixed-precision model, with the plan from which it was written."""

    model: Model
    plan: Plan
    clamped: tuple[str, ...]
    """The constants and masks that did not fit their new type."""

    @property
    def warnings(self) -> list[Notice]:
        if not self.clamped:
            return []
        return [Caution.CLAMPED(names=self.clamped)]


def write_graph(layers: Layers, policy: Policy, *, weakly_typed: bool = False) -> WrittenGraph:
    """Return the graph that `policy` describes.

    The graph keeps its inputs and outputs, and each barrier adds an output after them.

    A `weakly_typed` graph keeps all its types, and has the precisions in its `constraints`.
    The FP16 flag leaves the precisions to the builder, so it gets the graph that fp32 gets.
    """
    if policy.options.fp16_flag:
        return write_graph(layers, Policy(default="fp32"), weakly_typed=True)
    layers = layers_under(layers, policy.options)
    _check_barriers(layers.model, policy)
    if quantised := make_plan(layers, policy).quantised:
        layers, policy = with_smoothing(layers, policy)
    for rewrite in rewrites_of(Stage.RANGE, Stage.SPEED, Stage.WORKAROUND):
        if rewrite.settings_in(policy.options):
            layers, policy = _apply(rewrite, layers, policy)
    if quantised:
        layers, policy = with_qdq_opset(layers, policy, quantised, weakly_typed)
    writer = (_WeakWriter if weakly_typed else _PolicyWriter)(layers, policy)
    model = writer.write()
    model.origins.update(layers.model.origins)
    if weakly_typed:
        model.constraints = {
            **writer.plan.types,
            **dict.fromkeys([*layers.quantised, *quantised], INT8),
        }
    writer.add_barriers(model.proto.graph)
    model = model if weakly_typed else _with_wide_attention_written_out(model)
    model = with_true_axis_names(model, _profile_shapes(policy))
    return WrittenGraph(model, writer.plan, tuple(writer.clamped))


def _check_barriers(model: Model, policy: Policy) -> None:
    computed = {name for node in model.proto.graph.node for name in node.output}
    if bad := [name for name in policy.barriers if name not in computed or name not in model.types]:
        raise InputError(f"a barrier must be a tensor that the main graph computes: {some(bad)}")


def _profile_shapes(policy: Policy) -> list[dict[str, Shape]]:
    """Return the inputs' shapes at each profile's minimum, optimum and maximum."""
    return [
        shapes_at(profile.shapes, end)
        for profile in policy.options.all_profiles
        for end in ("min", "opt", "max")
        if profile.shapes
    ]


def _with_wide_attention_written_out(model: Model) -> Model:
    """Write each fp32 Attention as MatMul and Softmax. TensorRT has only 16-bit kernels for it."""
    wide = {
        node.name: node.op_type
        for node in model.nodes()
        if node.op_type == "Attention" and not node.domain
        if model.types.get(node.input[0]) == FP32
    }
    return write_out(model, wide) if wide else model


def _apply(rewrite: Rewrite, layers: Layers, policy: Policy) -> tuple[Layers, Policy]:
    """Return the rewritten layers, and the policy with a precision for each new one.

    A layer whose operator changes counts as new, since the rule for its old one no longer holds.
    """
    draft = Draft(layers.model, policy.barriers, make_plan(layers, policy).precisions)
    draft.layers = layers
    if not rewrite.apply(draft, rewrite.settings_in(policy.options)):
        return layers, policy
    result = Layers(draft.finish())
    named = {name: asked for name, asked in policy.layers.items() if name in result.by_name}
    for name, layer in result.by_name.items():
        if name in layers.by_name and layers.by_name[name].node.op_type == layer.node.op_type:
            continue
        inherited = (
            draft.precisions.get(draft.origins.get(name, name))
            if layer.mode is PrecisionMode.ACTIVE
            else None
        )
        if precision := draft.precisions.get(name, inherited):
            named[name] = precision
    return result, policy.model_copy(update={"layers": named})


class _PolicyWriter(RetypingWriter):
    """Writes a strongly typed graph: each layer in its planned type, with Casts between."""

    def __init__(self, layers: Layers, policy: Policy) -> None:
        super().__init__(layers, policy.barriers)
        self.plan = make_plan(layers, policy)
        ranges = (policy.calibration or Calibration()).layers
        self.quantisers = Quantisers(self, layers, self.plan.quantised, ranges)

    def emit(self, node: NodeProto) -> None:
        layer = self.layers.by_name[node.name]
        data_type = self.plan.types.get(node.name, FP32)
        inputs, outputs = (layer.slots.inputs, layer.slots.outputs) if layer.slots else ((), ())
        for index in outputs:
            node.output[index] = self.produce(node.output[index], data_type)

        form = FORMATS[self.plan.precisions.get(node.name, "fp32")]
        if node.op_type == "Conv" and (form.products or form.quantum):
            self._state_kernel_shape(node)
        if form.products:
            write_product(self, node, form)
        else:
            if outputs:
                self._retype_attributes(node, data_type)
            for index, name in enumerate(node.input):
                if index not in inputs:
                    node.input[index] = self.read(name, self.source.types.get(name))
                elif node.op_type == "Cast":
                    node.input[index] = self.read_for_cast(name, data_type)
                elif node.op_type in RECURRENT and index == 0:
                    node.input[index] = self.read_for_steps(name, data_type)
                else:
                    node.input[index] = self.read(name, data_type)
            if node.op_type == "Cast":
                self._avoid_missing_cast(node)
            self.quantisers.emit(node, raised=data_type != FP16)
        for name in layer.float_outputs:
            self.restore(name)

    def add_barriers(self, graph: GraphProto) -> None:
        """Make each barrier an output. One of unknown rank is flattened, as outputs need a rank."""
        written = {name for node in graph.node for name in node.output}
        outputs = {value.name for value in graph.output}
        for barrier in self.barriers:
            name, shape = barrier, self.source.shapes.get(barrier)
            if self.widened.get(barrier) in written:  # it may hold several parts, side by side
                name, shape = self.widened[barrier], shape and (None,) * len(shape)
            if name in outputs:
                continue
            outputs.add(name)
            if shape is None:
                name = self.op("Flatten", [name], self.types[name], f"{name}/flat", axis=0)
                shape = 1, None
                graph.node.append(self._nodes.pop())
            graph.output.append(helper.make_tensor_value_info(name, self.types[name], shape))

    def _state_kernel_shape(self, node: NodeProto) -> None:
        """Add `kernel_shape`, which TensorRT before 10.4 infers only from a constant weight."""
        kernel = self.source.shapes.get(node.input[1], ())[2:]
        if kernel and None not in kernel and all(a.name != "kernel_shape" for a in node.attribute):
            node.attribute.append(helper.make_attribute("kernel_shape", kernel))

    def _avoid_missing_cast(self, node: NodeProto) -> None:
        """Go through fp32 between uint8 and bf16, which TensorRT cannot cast directly."""
        ends = {self.types.get(node.input[0]), self.types.get(node.output[0])}
        if ends == {TensorProto.UINT8, BF16}:
            node.input[0] = self.cast(node.input[0], FP32)

    def _retype_attributes(self, node: NodeProto, data_type: int) -> None:
        for size in attribute_magnitudes(node):
            if node.op_type != "Clip" or size < 1:
                self.note_range(node.output[0], size, data_type)
        if node.op_type == "Cast":
            next(a for a in node.attribute if a.name == "to").i = data_type
        elif node.op_type == "ConstantOfShape":
            value = numpy_helper.to_array(node.attribute[0].t) if node.attribute else np.zeros(1)
            tensor = numpy_helper.from_array(saturate(value, data_type))
            node.ClearField("attribute")
            node.attribute.append(helper.make_attribute("value", tensor))
        elif node.op_type in ("Pad", "Clip") and data_type in NARROW:
            for attribute in node.attribute:
                if attribute.type == attribute.FLOAT:
                    attribute.f = float(saturate(np.array(attribute.f), data_type))


class _WeakWriter(_PolicyWriter):
    """Writes a weakly typed graph, which has no Casts and only clamps masks and epsilons."""

    def __init__(self, layers: Layers, policy: Policy) -> None:
        super().__init__(layers, policy)
        self._narrow: set[str] = set()

    def emit(self, node: NodeProto) -> None:
        layer = self.layers.by_name[node.name]
        if layer.slots and layer.slots.inputs and self.plan.types[node.name] == FP16:
            for index in layer.slots.inputs:
                name = node.input[index]
                node.input[index] = self.once((name, "in range"), partial(self._in_range, name))
            if node.op_type in ("Pad", "Clip"):
                self._retype_attributes(node, FP16)
            self._narrow.update(layer.float_outputs)
        self.quantisers.emit(node, raised=self.plan.types.get(node.name) != FP16)

    def _in_range(self, name: str) -> str:
        masked, faint = name in self.layers.masked, name in self.layers.faint
        if not (masked or faint) or name in self._narrow or self.types[name] == FP16:
            return name
        self.clamped[name] = None
        if weight := self.weights.get(name):
            return self.constant(weight.converted(FP16).converted(weight.data_type), name)
        name = self.clamp(name, FP16) if masked else name
        return self.lift(name, FP16) if faint else name
