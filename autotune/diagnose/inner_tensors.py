"""Finding the layers that a runtime computes wrongly, by comparing an engine's inner tensors.

Each layer is simulated on the inputs that it really had on the GPU. So an error counts only against
the layer that makes it, and one build can find every such layer. This runs in a worker process.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import NodeProto

from autotune.cpu.session import CpuModel
from autotune.cpu.survey import survey
from autotune.evaluate.context import Context
from autotune.ir.excerpts import Ancestry, with_given
from autotune.ir.layers import PRODUCTS
from autotune.ir.model import Model, reads
from autotune.ir.schema import RECURRENT
from autotune.ir.weights import numpy_type
from autotune.precision.rounding import simulated
from autotune.precision.write import write_graph
from autotune.rewrites.canonical import layers_under
from autotune.runtimes.base import Built
from autotune.spec.compare import finite
from autotune.spec.formats import BF16, FP16
from autotune.spec.metrics import difference, root_mean_square
from autotune.spec.policy import Options, Policy
from autotune.spec.tensors import Array, Tensors
from autotune.spec.trace import InnerError, Trace

_ROUNDINGS = 16  # a kernel may sum in another order, or in the narrow type
_FP32_TOLERANCE = 2.0**-13  # a GPU approximates functions such as Exp
_SMALLEST_SIZE = 2.0**-14  # below which fp16 loses digits
_MASK_SIZE = 1e30  # a value beyond it only masks, which an infinity does as well
_MOST_VALUES = 2**28
_CURED = 0.25  # of the error without looking


def trace(context: Context, policy: Policy, built: Built, index: int, folder: Path) -> Trace:
    """Build `policy` again with its inner tensors watched, and judge each on the sample `index`.

    The first build watches every tensor, or an even spread of them if they do not fit in memory.
    Watching a tensor keeps its layers from fusing, which can hide the fault. In that case another
    build watches far fewer. If a wrong tensor follows layers that were skipped, a last build
    watches those layers.
    """
    sample = context.problem.samples[index]
    inside = _Inside(context, policy, sample)
    with context.gpu(alone=False), context.backend.load(built.engine, built.options) as runner:
        cured_below = _CURED * _size(context, index, runner.run(sample))
    is_cured = False

    def look(names: Collection[str], subfolder: str) -> dict[str, InnerError]:
        nonlocal is_cured
        seen = inside.watch(names, folder / subfolder)
        is_cured |= _size(context, index, seen) < cured_below
        return inside.judge(seen)

    spread = inside.spread()
    errors = look(spread, "spread")
    if is_cured and not _any_departs(errors) and (step := math.isqrt(len(spread))) > 1:
        sparse = look(spread[::step], "sparse")
        errors = sparse if _any_departs(sparse) else errors
    if stretches := inside.leading_stretches(errors):
        closer = look(_tensors_in(stretches), "closer")
        for stretch in stretches:
            own = {name: closer[name] for name in stretch.results if name in closer}
            # If none departs, watching them has hidden the fault, and the first finding stands.
            if _any_departs(own):
                errors |= own
    by_depth = tuple(errors[name] for name in inside.layer_of if name in errors)
    return Trace(by_depth=by_depth, cured_by_looking=is_cured)


def _any_departs(errors: Mapping[str, InnerError]) -> bool:
    return any(inner.departs for inner in errors.values())


@dataclass(frozen=True)
class _Stretch:
    """The part of a graph that computes one watched tensor from the watched ones before it."""

    starts: Sequence[str]
    """The watched tensors that it reads."""
    results: Sequence[str]
    """The results of its layers, with the watched one last."""


def _tensors_in(stretches: Iterable[_Stretch]) -> set[str]:
    return {name for stretch in stretches for name in (*stretch.starts, *stretch.results)}


class _Inside:
    """Runs one policy's graph on one sample, and compares its layers' results with the CPU's."""

    def __init__(self, context: Context, policy: Policy, sample: Tensors) -> None:
        self._context, self._options, self._sample = context, policy.options, sample
        self._model = written_graph(context, policy)
        self._ancestry = Ancestry(self._model.proto.graph.node)
        layers = context.problem.layers
        layers = layers if policy.options.fp16_flag else layers_under(layers, policy.options)
        self._shapes, _ = survey(layers, [sample], context.threads)
        written = {name for node in self._model.proto.graph.node for name in node.output}
        self.layer_of = {
            name: layer.node
            for layer in layers.active
            for name in layer.float_outputs
            if name in written and name in self._shapes and name in layers.varying
        }

    def spread(self) -> list[str]:
        """Return the names of all the results, or of every nth if they would not fit in memory."""
        step = math.ceil(self._values_in(self.layer_of) / _MOST_VALUES) or 1
        return list(self.layer_of)[::-step]

    def leading_stretches(self, errors: Mapping[str, InnerError]) -> list[_Stretch]:
        """Return the earliest wrong stretches with unseen layers, as many as fit in memory."""
        stretches: list[_Stretch] = []
        for name, inner in errors.items():
            if inner.departs and inner.unseen:
                stretch = self._stretch(name, errors)
                if stretches and self._values_in(_tensors_in([*stretches, stretch])) > _MOST_VALUES:
                    break
                stretches.append(stretch)
        return stretches

    def watch(self, names: Collection[str], folder: Path) -> Tensors:
        """Return the outputs, and those of the named results that the runtime shows."""
        ranks = {name: len(self._shapes[name]) for name in self.layer_of if name in names}
        folder.mkdir(parents=True, exist_ok=True)
        backend = self._context.backend
        with self._context.gpu(alone=backend.capabilities().builds_use_gpu):
            return backend.watch(self._model, ranks, folder, self._options, self._sample)

    def judge(self, seen: Tensors) -> dict[str, InnerError]:
        """Compare each result that was seen with what the ones seen before it should give."""
        model, options = self._model, self._options
        given = {
            name: seen[name].astype(numpy_type(model.types[name]), copy=False)
            for name in self.layer_of
            if name in seen
        }
        opened, computed = with_given(simulated(model, tf32=options.tf32), given)
        expected = CpuModel(opened, threads=self._context.threads)(self._sample | given)
        errors = {}
        for name, actual in given.items():
            *unseen, node = (self.layer_of[result] for result in self._stretch(name, given).results)
            errors[name] = InnerError(
                layer=node.name,
                operator=node.op_type,
                tensor=name,
                error=finite(relative_error(actual, expected[computed[name]])),
                tolerance=tolerance(self._context, model, options, [*unseen, node]),
                unseen=tuple(layer.name for layer in unseen),
            )
        return errors

    def _stretch(self, name: str, watched: Collection[str]) -> _Stretch:
        nodes = self._ancestry.of([name], watched)
        made = (result for node in nodes for result in node.output)
        before = [result for result in made if result in self.layer_of and result not in watched]
        starts = [read for node in nodes for read in reads(node) if read in watched]
        return _Stretch(starts, [*before, name])

    def _values_in(self, names: Iterable[str]) -> int:
        return sum(math.prod(self._shapes[name]) for name in names)


def written_graph(context: Context, policy: Policy) -> Model:
    is_weak = context.backend.capabilities().is_weak(policy.options)
    return write_graph(context.problem.layers, policy, weakly_typed=is_weak).model


def relative_error(actual: Array, expected: Array) -> float:
    """Return the RMS error over the RMS size. A NaN or an infinity of its own makes it infinite."""
    if actual.shape != expected.shape:
        return math.inf
    judged = np.abs(expected.astype(np.float32)) < _MASK_SIZE
    if not judged.any():
        return 0.0
    actual, expected = (array[judged].astype(np.float32) for array in (actual, expected))
    error = root_mean_square(difference(actual, expected))
    size = max(root_mean_square(expected), _SMALLEST_SIZE)
    return error / size if math.isfinite(error) else math.inf


def tolerance(
    context: Context, model: Model, options: Options, nodes: Iterable[NodeProto]
) -> float:
    """Return the relative error that the coarsest type of these nodes explains.

    A product may run in TF32, and a weakly typed layer in fp16, whatever the graph says.
    """
    nodes = list(nodes)
    types = {model.types.get(name) for node in nodes for name in (*node.input, *node.output)}
    if BF16 in types:
        return _ROUNDINGS * 2.0**-8
    multiplies = any(node.op_type in PRODUCTS or node.op_type in RECURRENT for node in nodes)
    if FP16 in types or multiplies or context.backend.capabilities().is_weak(options):
        return _ROUNDINGS * 2.0**-11
    return _FP32_TOLERANCE


def _size(context: Context, index: int, outputs: Tensors) -> float:
    readings, _ = context.problem.judge(index, outputs)
    return max(readings[c.label].error / (c.limit or 1.0) for c in context.problem.error_checks)
