"""CPU experiments on the original model. Each function runs in a worker process."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np

from autotune.compare import compare, difference, scale_of
from autotune.graph.cpu import CpuModel, cpu_session, run_session
from autotune.graph.rewrite import rewrite
from autotune.graph.roles import Layers
from autotune.graph.rounding import Rounding, simulated, with_roundings
from autotune.graph.selections import with_given_picks
from autotune.graph.survey import survey
from autotune.policy import Policy
from autotune.search.bench import Bench
from autotune.tensors import Shape, Tensors


@dataclass(frozen=True)
class _Baseline:
    """The picks are held at the reference's, so that one flipped tie does not drown the rest."""

    layers: Layers
    inputs: Tensors
    weights: Tensors
    outputs: Tensors


def watch(bench: Bench, index: int) -> tuple[dict[str, Shape], dict[str, float]]:
    return survey(bench.problem.layers, [bench.problem.samples[index]], bench.threads)


def probe(bench: Bench, roundings: Mapping[str, Rounding], rows: int | None) -> list[float]:
    """The mean squared error that `roundings` cause in each check."""
    problem, base = bench.problem, _baseline(bench, rows)
    try:
        model = with_roundings(base.layers, roundings)
        found = CpuModel(model, problem.scores, base.weights, threads=bench.threads)(base.inputs)
    except Exception:  # the rounding broke something, such as a computed size
        return [math.inf] * len(problem.checks)
    return _variances(bench, found, base.outputs)


def noise_floor(bench: Bench, rows: int | None) -> tuple[list[float], dict[str, float]]:
    """What a mere change of fp32 rounding does: as variances, and in the user's metric."""
    problem, base = bench.problem, _baseline(bench, rows)
    reordered = simulated(base.layers.model, tf32=False)
    found = CpuModel(reordered, problem.scores, base.weights, threads=bench.threads)(base.inputs)
    readings = compare(problem.checks, problem.budget.metric, found, base.outputs)
    floors = {}
    for check in problem.checks:
        if not check.exact and math.isfinite(error := readings[check.label].error):
            last_bit = scale_of(base.outputs[check.output]) * 2.0**-24
            floors[check.label] = max(error, last_bit if problem.budget.metric == "abs" else 0)
    return [v if math.isfinite(v) else 0.0 for v in _variances(bench, found, base.outputs)], floors


def fold(bench: Bench, kept_apart: list[str]) -> list[float]:
    """The mean squared error from what a runtime fuses in fp32, but for the given tensors."""
    problem = bench.problem
    model = rewrite(problem.layers, Policy(default="fp32", barriers=tuple(kept_apart))).model
    serialised = model.to_proto().SerializeToString()
    found, base = (
        run_session(cpu_session(serialised, fuse=fuse), problem.samples[0])
        for fuse in (True, False)
    )
    return [reading.rms**2 for reading in compare(problem.checks, "abs", found, base).values()]


def _variances(bench: Bench, found: Tensors, base: Tensors) -> list[float]:
    """Indices do not move by degrees, so the error of the scores behind them stands in."""
    problem = bench.problem
    readings = compare(problem.checks, "abs", found, base)
    variances = []
    for check in problem.checks:
        variance = readings[check.label].rms ** 2
        for selection in problem.selections:
            if check.output in selection.affects:
                gap = difference(found[selection.scores], base[selection.scores])
                unit = 1.0 if check.exact else scale_of(base[check.output])
                unit /= scale_of(base[selection.scores]) or 1.0
                variance += float(np.square(gap * unit, dtype=np.float64).mean())
        variances.append(variance if math.isfinite(variance) else math.inf)
    return variances


def _baseline(bench: Bench, rows: int | None) -> _Baseline:
    """On the first `rows` of the first sample's batch, where the model accepts that."""
    if "baseline" not in bench.memo:
        problem = bench.problem
        model, sample = problem.layers.model, problem.samples[0]
        weights = {name: weight.array() for name, weight in model.weights.items()}
        layers = problem.layers
        if problem.selections:
            layers = Layers(with_given_picks(model, problem.selections))
        picks = [selection.picks for selection in problem.selections]

        def run(inputs: Tensors) -> _Baseline:
            if picks:
                found = CpuModel(model, picks, weights, threads=bench.threads)(inputs)
                inputs = {**inputs, **{name: found[name] for name in picks}}
            outputs = CpuModel(layers.model, problem.scores, weights, threads=bench.threads)(inputs)
            compare(problem.checks, "abs", outputs, outputs)  # the budget's slices must fit
            return _Baseline(layers, inputs, weights, outputs)

        batched = problem.batched_inputs
        try:
            baseline = run({n: a[:rows] if n in batched else a for n, a in sample.items()})
        except Exception:
            baseline = run(sample)
        bench.memo["baseline"] = baseline
    return cast(_Baseline, bench.memo["baseline"])
