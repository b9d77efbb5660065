"""Turning what the user gave into a Problem: samples, a shape profile and the reference."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping

import numpy as np

from autotune.budget import Budget, Check
from autotune.compare import select
from autotune.data import (
    Data,
    complete_profile,
    format_profile,
    load_outputs,
    load_samples,
    random_samples,
    resize,
)
from autotune.errors import InputError, one_line
from autotune.graph.cpu import CpuModel
from autotune.graph.hints import input_hints
from autotune.graph.load import ModelSource
from autotune.graph.model import Model
from autotune.graph.selections import after_picks, find_selections
from autotune.measure.problem import Problem
from autotune.measure.reference import Reference, open_reference, run_on
from autotune.policy import ShapeRange
from autotune.summary import Data as DataSummary
from autotune.tensors import Tensors, is_float, shapes_of

log = logging.getLogger(__name__)

RANDOM = "random"
RANDOM_SAMPLES = 4
HELD_OUT_SHARE = 4  # one sample in four


def prepare(
    source: ModelSource,
    model: Model,
    budget: Budget,
    *,
    data: Data | None,
    reference: Data | None,
    profile: Mapping[str, ShapeRange],
    seed: int = 0,
    hold_out: bool = False,
) -> Problem:
    if seed < 0:
        raise InputError(f"--seed must be 0 or more, not {seed}")
    checks = budget.checks(model.outputs)
    real = data is not None and not (isinstance(data, str) and data == RANDOM)
    if data is None or not real:
        if reference is not None:
            raise InputError("--reference needs --data: the inputs that those outputs came from")
        ranges, warnings = complete_profile(model.inputs, profile, None)
        hints = input_hints(model.skeleton())
        samples = random_samples(model.inputs, ranges, hints, seed, RANDOM_SAMPLES)
        warnings.append(
            "the inputs are random, and say little about the error on real ones; they can even "
            "hide a NaN. Give real samples with --data"
        )
    else:
        samples = load_samples(data, model.inputs, profile)
        ranges, warnings = complete_profile(model.inputs, profile, samples)
    if ranges:
        log.info("Shape profile: %s", format_profile(ranges))

    log.info("Running the reference on %d sample(s)", len(samples))
    run = open_reference(source, model, samples[0], required=reference is None)
    if reference is not None:
        expected = load_outputs(reference, model.outputs, samples)
    else:
        assert run is not None
        expected = [run_on(run, sample, f"sample {i}") for i, sample in enumerate(samples)]
    for index, outputs in enumerate(expected):
        check_expected(checks, outputs, f"sample {index}")

    held_out = len(samples) // HELD_OUT_SHARE if hold_out else 0
    if hold_out and not held_out:
        warnings.append(
            f"with fewer than {HELD_OUT_SHARE} samples none is kept out of the search, so the "
            "policy may fit these samples better than others"
        )
    problem = Problem(
        os.fspath(source) if isinstance(source, str | os.PathLike) else "model",
        model,
        samples,
        expected,
        budget,
        checks,
        ranges,
        DataSummary(
            kind="real" if real else "random",
            samples=len(samples),
            held_out=held_out,
            reference="onnxruntime" if reference is None else "user",
        ),
        list(range(len(samples))),
        runs_on_cpu=run is not None,
        warnings=warnings,
    )
    _cover_profile(problem, run)
    if run is None:
        warnings.append("ONNX Runtime cannot run this model, so no layer can be probed on the CPU")
    else:
        _record_selections(problem, model)
    return problem


def check_expected(checks: tuple[Check, ...], outputs: Tensors, which: str) -> None:
    for name, array in outputs.items():
        if is_float(array.dtype) and np.isnan(array).any():
            raise InputError(f"the reference output {name!r} has a NaN on {which}")
    for check in checks:
        whole = outputs[check.output]
        if not check.excluded and whole.size and not select(check, whole).size:
            raise InputError(f"--max-err {check.label!r} selects nothing of shape {whole.shape}")
    for name in {check.output for check in checks} - {
        c.output for c in checks if c.index == (...,)
    }:
        rest = Check(name, name, 0, excluded=tuple(c.index for c in checks if c.output == name))
        if select(rest, outputs[name]).size:
            raise InputError(
                f"the slices leave part of output {name!r} without a budget; "
                f"add --max-err {name}=VALUE for the rest"
            )


def _cover_profile(problem: Problem, run: Reference | None) -> None:
    """Add samples at the profile's ends, and put one with the opt shapes first."""
    given = list(problem.samples)
    for end in ("max", "min", "opt"):
        shapes = {name: getattr(each, end) for name, each in problem.profile.items()}
        index = next(
            (
                i
                for i in problem.searched
                if shapes.items() <= shapes_of(problem.samples[i]).items()
            ),
            None,
        )
        if index is not None:
            sample, outputs = problem.samples.pop(index), problem.expected.pop(index)
        else:
            try:
                if run is None:
                    raise InputError("ONNX Runtime cannot run the model")
                largest = max(problem.searched, key=lambda i: _elements(problem.samples[i]))
                sample = resize(problem.samples[largest], shapes)
                outputs = run_on(run, sample, "them")
                check_expected((), outputs, "them")
            except InputError as error:
                problem.warnings.append(f"the profile's {end} shapes were not checked: {error}")
                continue
        problem.samples.insert(0, sample)
        problem.expected.insert(0, outputs)
    places = {id(sample): index for index, sample in enumerate(problem.samples)}
    problem.given = [places[id(sample)] for sample in given]


def _elements(sample: Tensors) -> int:
    return sum(array.size for array in sample.values())


def _record_selections(problem: Problem, model: Model) -> None:
    selections = find_selections(model)
    if not selections:
        return
    names = [spec.name for spec in after_picks(model, selections).inputs]
    names += [name for selection in selections for name in selection.operands]
    try:
        run = CpuModel(model, names)
        found = map(run, problem.samples)
        problem.inner = [{name: each[name] for name in names} for each in found]
    except Exception as error:
        problem.warnings.append(f"ties cannot be told from wrong picks: {one_line(error, 200)}")
    else:
        problem.selections = selections
