"""Building and measuring the stock alternatives, with the same harness as autotune's engines."""

from __future__ import annotations

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.backends import trt_build, trt_flavour
from autotune.backends.base import Built
from autotune.backends.tensorrt import TensorRT
from autotune.compare import finite
from autotune.graph.load import load_model
from autotune.measure import tasks
from autotune.measure.context import Context
from autotune.measure.examine import Examination
from autotune.measure.items import batch_size
from autotune.measure.session import Session
from autotune.policy import Options, Policy
from autotune.workers.pool import Task

UNIFORM = {
    "fp16": (Policy.uniform("fp16"), True),
    "bf16": (Policy.uniform("bf16"), True),
    "fp32+tf32": (Policy.uniform("fp32"), True),
    "fp32": (Policy.uniform("fp32"), False),
}
PEERS = {"AutoCast": "autocast.onnx", "ORT float16": "ort_float16.onnx"}


@dataclass
class Stock:
    name: str
    built: Built | None
    error: float = math.inf
    """Infinite if it gives a NaN, is unstable or does not build."""
    note: str | None = None
    fresh_errors: tuple[float, ...] = ()

    def figures(self) -> dict[str, object]:
        return {
            "name": self.name,
            "layout": self.built and self.built.options.layout,
            "note": self.note,
            "error": finite(self.error),
            "fresh_errors": list(map(finite, self.fresh_errors)),
        }


def moved(build: Stock, folder: Path) -> Stock:
    """`build`, with its files taken out of the scratch space."""
    if build.built is None:
        return build
    shutil.rmtree(folder, ignore_errors=True)
    shutil.move(build.built.engine.parent, folder)
    return replace(build, built=Built(folder / build.built.engine.name, build.built.options))


def worst_errors(
    context: Context, built: Built, sets: Sequence[range]
) -> tuple[list[float], str | None]:
    """The error on each set of samples, and the first fault."""
    errors, fault = [], None
    with context.backend.load(built.engine, built.options) as runner:
        for indices in sets:
            examination = Examination(context.problem)
            with context.gpu(alone=False):
                examination.run_each(runner, indices)
                examination.repeat(runner, indices, 20, 0.3)
            found = examination.findings()
            worst = max(found.readings.values(), key=lambda reading: reading.error)
            errors.append(math.inf if found.unstable else worst.error)
            fault = fault or found.unstable or worst.fault
    return errors, fault


def item_errors(context: Context, built: Built, sets: Sequence[range]) -> list[list[float]]:
    """For each set of samples, the error of each row, or of each sample if rows have none."""
    problem = context.problem

    def errors(index: int) -> list[float]:
        (reading,) = problem.judge(index, runner.run(problem.samples[index]))[0].values()
        if reading.rows is not None:
            return reading.rows.tolist()
        rows = batch_size(problem.checks, problem.expected[index]) or 1  # a NaN fails them all
        return [reading.error] * rows

    with context.backend.load(built.engine, built.options) as runner, context.gpu(alone=False):
        return [[error for index in indices for error in errors(index)] for indices in sets]


def build_one(
    context: Context,
    name: str,
    source: Path | Policy,
    options: Options,
    folder: Path,
    sets: Sequence[range],
) -> Stock:
    if source == Policy.uniform("bf16") and context.problem.layers.model.opsets[""] < 13:
        return Stock(name, None, note="the model's opset has no bf16")
    can = context.backend.capabilities()
    if can.weakly_typed and (isinstance(source, Path) or can.missing(source)):
        return Stock(name, None, note="a weakly typed runtime has only its own fp16 and fp32")
    if isinstance(source, Path):
        folder.mkdir()
        built = context.backend.build(load_model(source), folder, options, context.problem.samples)
    else:
        built = tasks.build(context, source.model_copy(update={"options": options}), folder)
    errors, note = worst_errors(context, built, sets)
    return Stock(name, built, errors[0], note, tuple(errors[1:]))


def build_int8(context: Context, source: Path, options: Options, folder: Path) -> Built:
    """A weakly typed TensorRT builds the file as `trtexec --int8 --fp16` does, unconstrained."""
    backend, samples = context.backend, context.problem.samples
    folder.mkdir(exist_ok=True)
    if not (isinstance(backend, TensorRT) and backend.capabilities().weakly_typed):
        return backend.build(load_model(source), folder, options, samples)
    trt, builder = backend.trt, trt_build.new_builder(backend.trt)
    network = builder.create_network(trt_flavour.network_flags(trt, weakly_typed=True))
    parser, config = trt.OnnxParser(network, backend.log.logger), builder.create_builder_config()
    if not parser.parse_from_file(str(source)):
        raise backend.log.failure("parse the model")
    config.set_flag(trt.BuilderFlag.INT8)
    config.set_flag(trt.BuilderFlag.FP16)
    trt_build.set_shapes(trt, builder, network, config, options, samples)
    turn = context.gpu(alone=context.jobs == 1)
    with turn, trt_flavour.timing_cache(trt, config, backend.settings.cache):
        serialised = builder.build_serialized_network(network, config)
    if serialised is None:
        raise backend.log.failure("build the engine")
    (folder / "model.engine").write_bytes(serialised)
    return Built(folder / "model.engine", options)


def error_and_agreement(
    context: Context, built: Built, indices: Sequence[int]
) -> tuple[float | None, float | None]:
    """The worst sample's error, and top-1 agreement if the output is a row of scores an item."""
    problem, errors, same = context.problem, [], []
    with context.backend.load(built.engine, built.options) as runner, context.gpu(alone=False):
        for index in indices:
            found = runner.run(problem.samples[index])
            errors += [reading.error for reading in problem.judge(index, found)[0].values()]
            name, expected = next(iter(problem.expected[index].items()))
            if expected.ndim == 2:
                same += (found[name].argmax(1) == expected.argmax(1)).tolist()
    return finite(max(errors)), sum(same) / len(same) if same else None


def build_all(
    session: Session,
    folder: Path,
    base: Options,
    layouts: tuple[str, ...],
    sets: Sequence[range],
) -> list[Stock]:
    """Every stock build in every layout. The peers keep their runtime's default, TF32 on.

    The first of `sets` holds the samples that autotune is given, and the others fresh ones.
    """
    recipes = {**UNIFORM, **{name: (folder / file, True) for name, file in PEERS.items()}}
    work: list[Task] = []
    for name, (source, tf32) in recipes.items():
        for layout in layouts:
            options = base.model_copy(update={"tf32": tf32, "layout": layout})
            target = session.scratch.path / f"stock-{len(work)}"
            work.append(Task(build_one, (name, source, options, target, sets)))
    session.pool.run(work)
    return [task.value or Stock(task.arguments[0], None, note=str(task.error)) for task in work]
