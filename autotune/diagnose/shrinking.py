"""Cutting a graph down to the few nodes that still show a runtime's fault, in a worker process."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from onnx import NodeProto

from autotune.cpu.session import CpuModel
from autotune.diagnose.inner_tensors import relative_error, tolerance, written_graph
from autotune.evaluate.context import Context
from autotune.ir.excerpts import Ancestry, excerpt
from autotune.ir.model import Model, reads
from autotune.ir.weights import Weight, numpy_type
from autotune.precision.rounding import simulated
from autotune.spec.errors import BackendError, DiskError
from autotune.spec.formats import FLOATS
from autotune.spec.policy import Policy
from autotune.spec.tensors import Tensors
from autotune.spec.trace import Repro, Trace

_DILUTION = 8  # a part shows the same fault if it keeps this fraction of the error
_GROSS_ERROR = 0.25  # and so does any part that errs by this much
_FEW_NODES = 24  # the largest part in which each node is worth a build without it


@dataclass(frozen=True)
class _Part:
    """A graph, which may be cut from a larger one, and its inputs."""

    model: Model
    inputs: Tensors

    @property
    def nodes(self) -> Sequence[NodeProto]:
        return self.model.proto.graph.node

    @cached_property
    def varying(self) -> list[NodeProto]:
        """Return the nodes that depend on the inputs."""
        varying, reached = [], set(self.inputs)
        for node in self.nodes:
            if not reached.isdisjoint(reads(node)):
                varying.append(node)
                reached.update(node.output)
        return varying

    @cached_property
    def constant(self) -> list[NodeProto]:
        varying = {node.name for node in self.varying}
        return [node for node in self.nodes if node.name not in varying]


def shrink(
    context: Context, policy: Policy, trace: Trace | None, index: int, folder: Path
) -> Repro | None:
    """Return the smallest graph and input that were seen to show the fault, if any does.

    It starts from the first layer that departs, or else from the whole graph. It bisects each end,
    and then tries to do without each node that is left.
    """
    whole = _Part(written_graph(context, policy), context.problem.samples[index])
    shrinker, starts = _Shrinker(context, policy, whole, folder), [whole.varying]
    if trace and trace.departures:
        watched = {inner.tensor for inner in trace.by_depth}
        starts.insert(0, Ancestry(whole.varying).of([trace.departures[0].tensor], watched))
    if not any(map(shrinker.cut_down_to, starts)):
        return None
    shrinker.trim_ends()
    shrinker.drop_nodes()
    shrinker.trim_batch()
    return shrinker.repro


class _Shrinker:
    """Holds the last part that showed the fault, from which it cuts the next."""

    repro: Repro

    def __init__(self, context: Context, policy: Policy, whole: _Part, folder: Path) -> None:
        self._context, self._part = context, whole
        self._folders = (folder / f"part-{number}" for number in itertools.count())
        self._options = policy.options.model_copy(update={"profile": {}, "profiles": None})
        self._least_error: float | None = None

    def trim_ends(self) -> None:
        """Drop the last nodes, those that the worst output does not need, and then the first."""
        nodes = self._part.varying
        bisect_left(range(1, len(nodes)), True, key=lambda end: self.cut_down_to(nodes[:end]))
        needed = Ancestry(self._part.varying).of([_worst_output(self.repro)[0]])
        if len(needed) < len(self._part.varying):
            self.cut_down_to(needed)
        nodes = self._part.varying
        bisect_left(range(1, len(nodes)), True, key=lambda size: self.cut_down_to(nodes[-size:]))

    def drop_nodes(self) -> None:
        """Try a small part without each node in turn, until the fault needs all that are left.

        A dropped node's result becomes an input, or a weight if it depends on no input.
        """
        size = _FEW_NODES + 1
        while len(self._part.nodes) < size:
            size = len(self._part.nodes)
            for name in reversed([node.name for node in self._part.nodes]):
                if any(node.name == name for node in self._part.nodes):
                    self.cut_down_to([n for n in self._part.varying if n.name != name], name)

    def trim_batch(self) -> None:
        """Keep only the worst row of the batch, if that is enough."""
        name, _ = _worst_output(self.repro)
        actual, expected = self.repro.actual[name], self.repro.expected[name]
        if actual.shape != expected.shape or expected.shape[:1] <= (1,):
            return
        row = int(np.argmax(list(map(relative_error, actual, expected))))
        self.cut_down_to(self._part.varying, row=(row, len(expected)))

    def cut_down_to(
        self, nodes: Sequence[NodeProto], folded: str = "", row: tuple[int, int] | None = None
    ) -> bool:
        """Keep only `nodes` if they show the fault, and return whether they do.

        The constant nodes that they read are kept too, but the one named `folded` is replaced by
        its value. Given `row`, an index and the batch size, only that row of the batch is kept.
        """
        try:
            part = self._cut(nodes, folded, row)
            repro = self._run(part)
        except DiskError:
            raise
        except Exception:  # not every part of a graph is a graph that runs
            return False
        _, error = _worst_output(repro)
        explained = tolerance(self._context, part.model, self._options, nodes)
        if error <= max(explained, self._least_error or 0):
            return False
        self._least_error = self._least_error or min(error / _DILUTION, _GROSS_ERROR)
        self._part, self.repro = part, repro
        return True

    def _cut(self, nodes: Sequence[NodeProto], folded: str, row: tuple[int, int] | None) -> _Part:
        """Return the part of `nodes`, with its inputs as the present part's simulation has them."""
        old, model, inside = self._part, self._part.model, {node.name for node in nodes}
        read = [name for node in nodes for name in reads(node)]
        outside = [node for node in old.varying if node.name not in inside]
        offered = {*old.inputs, *(name for node in outside for name in node.output)}
        wanted = {spec.name for spec in model.outputs}.union(*map(reads, outside))
        inputs = [name for name in dict.fromkeys(read) if name in offered]
        outputs = [n for node in nodes for n in node.output if n in wanted]
        outputs = [name for name in outputs if model.types.get(name) in FLOATS]
        if not outputs:
            raise BackendError("the part has no float output")
        fixed = [name for node in old.constant if node.name == folded for name in node.output]
        values = self._simulate(old, [*inputs, *outputs, *fixed])
        model = replace(model, weights=model.weights | {n: Weight.of(values[n]) for n in fixed})
        if row is not None:
            at, size = row
            values = {n: a[at : at + 1] if a.shape[:1] == (size,) else a for n, a in values.items()}
        constant = Ancestry(node for node in old.constant if node.name != folded).of(read)
        ends = ({name: values[name] for name in names} for names in (inputs, outputs))
        model = excerpt(model, [*constant, *nodes], *ends)
        return _Part(model, {spec.name: values[spec.name] for spec in model.inputs})

    def _run(self, part: _Part) -> Repro:
        expected = self._simulate(part, [spec.name for spec in part.model.outputs])
        backend, folder = self._context.backend, next(self._folders)
        folder.mkdir(parents=True)
        with self._context.gpu(alone=backend.capabilities().builds_use_gpu):
            built = backend.build(part.model, folder, self._options, [part.inputs])
            with backend.load(built.engine, built.options) as runner:
                actual = runner.run(part.inputs)
        return Repro(
            folder / "model.onnx",
            tuple(node.op_type for node in part.nodes),
            part.inputs,
            expected,
            actual,
            backend.environment(),
            built.options,
            built.recipe,
            tuple(map(str, backend.settings.plugins)),
        )

    def _simulate(self, part: _Part, names: Sequence[str]) -> Tensors:
        inner = [name for name in names if name not in part.inputs]
        stand_in = simulated(part.model, tf32=self._options.tf32)
        values = CpuModel(stand_in, inner, threads=self._context.threads)(part.inputs) | part.inputs
        return {name: values[name].astype(numpy_type(part.model.types[name])) for name in names}


def _worst_output(repro: Repro) -> tuple[str, float]:
    """Return the name of the output with the largest relative error, and that error."""
    errors = {n: relative_error(repro.actual[n], array) for n, array in repro.expected.items()}
    return max(errors.items(), key=lambda item: item[1])
