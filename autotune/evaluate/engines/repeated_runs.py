"""Running an engine on samples, again and again, and judging it by its worst run."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from autotune.evaluate.engines.stability import Glitches, changed, instability
from autotune.evaluate.engines.worst_sample import Locator
from autotune.evaluate.holdout.independent_items import largest
from autotune.evaluate.problem import Problem
from autotune.evaluate.tasks.scorers import Kept
from autotune.evaluate.workload import Row
from autotune.runtimes.base import Runner
from autotune.spec.compare import Reading, Readings, over_samples, worst
from autotune.spec.errors import InputError
from autotune.spec.policy import Policy
from autotune.spec.summary import End, Where
from autotune.spec.task import Score
from autotune.spec.tensors import Array, Tensors, shapes_of

_ALTERNATING = 4
_FEWEST_REPEATS = 2
_FAULTY_KEPT = 16
_SINGLE_STEPS = 32


@dataclass
class Findings:
    readings: Readings = field(default_factory=dict)
    where: Where | None = None
    by_profile: dict[int, Readings] = field(default_factory=dict)
    """Where the engine has several profiles, the readings of each one's samples."""
    made_up_errors: dict[str, End] = field(default_factory=dict)
    """The checks whose error is largest on an input made up for that end of the profile."""
    ties: int = 0
    tie_gap: float = 0.0
    unstable: str | None = None
    runs: dict[str, int] = field(default_factory=dict)
    tails: dict[str, list[float]] = field(default_factory=dict)
    """By check, the largest errors of the search's items, from the largest down."""
    exceeded: int = 0
    """How many of the held-out items are over a limit."""
    task: Score | None = None
    faulty: list[int] = field(default_factory=list)
    """A few samples on which an output is no number, or differs where it must match."""


class Examination:
    """Collects runs, from one runner or several, until `findings` sums them up."""

    def __init__(self, problem: Problem, on_sample: Callable[[], None] = lambda: None) -> None:
        self._problem, self._on_sample = problem, on_sample
        self._readings: dict[int, Readings] = {}
        self._by_item: dict[int, Array] = {}
        self._ties: dict[int, int] = {}
        self._first_outputs: dict[int, Tensors] = {}
        self._single_steps: list[Readings] = []
        self._passes: list[Kept] = []
        self._scoring_fault: str | None = None
        self._fault_at_scale: str | None = None
        self._locator = Locator(problem)
        self._findings = Findings()

    def add(self, index: int, outputs: Tensors) -> None:
        """Judge the outputs of one run on the sample `index`, and keep its worst errors so far."""
        readings, matched = self._problem.judge(index, outputs)
        self._locator.add(index, readings, outputs, matched.expected)
        self._readings[index] = worst([self._readings.get(index, {}), readings])
        errors = np.array(
            [self._problem.items.errors(index, reading) for reading in readings.values()]
        )
        self._by_item[index] = np.maximum(errors, self._by_item.get(index, 0))
        self._ties[index] = max(self._ties.get(index, 0), matched.ties)
        self._findings.tie_gap = max(self._findings.tie_gap, matched.gap)

    def add_pass(self, runs: Iterable[tuple[int, Tensors]]) -> None:
        """Judge one run on each sample. The task scores these runs together.

        It scores them again for each profile that borrowed rows, with that profile's outputs.
        """
        scorer, kept = self._problem.scorer, {}
        elsewhere: dict[int, dict[Row, Any]] = defaultdict(dict)
        for index, outputs in runs:
            self.add(index, outputs)
            self._on_sample()
            if scorer is not None:
                try:
                    kept[index] = scorer.keep(index, outputs)
                    if source := self._problem.workload.borrowed.get(index):
                        elsewhere[source.profile] |= scorer.keep_rows(source.rows, outputs)
                except InputError as error:
                    self._scoring_fault = str(error)
        self._passes.append(kept)
        self._passes += (_with_rows(kept, rows) for rows in elsewhere.values())

    def run_each(self, runner: Runner, indices: Iterable[int]) -> None:
        """Run the samples `indices` once. A model with a state runs all samples, in order."""
        problem = self._problem
        if not problem.state.fed:
            self.add_pass((index, runner.run(problem.samples[index])) for index in indices)
            return
        self.add_pass(self._streamed(runner))
        spread = problem.given[:: math.ceil(len(problem.given) / _SINGLE_STEPS)]
        self._single_steps = [problem.judge(i, runner.run(problem.samples[i]))[0] for i in spread]

    def try_scales(self, runner: Runner, policy: Policy, count: int | None = None) -> None:
        """Look for a fault at each scale of random inputs, on `count` samples of it or on all."""
        problem = self._problem
        for scale in problem.scales:
            self._fault_at_scale = (
                self._fault_at_scale
                or scale.overflow(problem.layers, policy)
                or scale.deviation(runner.run, problem.error_checks, count)
            )

    def _streamed(self, runner: Runner) -> Iterator[tuple[int, Tensors]]:
        """Yield each sample's outputs, feeding the engine its own state so that errors build up."""
        problem, outputs = self._problem, Tensors()
        made_up = set(range(len(problem.samples))).difference(problem.given)
        for place, index in enumerate([*problem.given, *made_up]):
            sample = problem.samples[index]
            if place in problem.workload.continuing:
                sample = problem.state.following(sample, outputs)
            outputs = runner.run(sample)
            yield index, outputs

    def repeat(
        self,
        runner: Runner,
        indices: Sequence[int],
        count: int,
        seconds: float,
        pause: Callable[[], float] = lambda: 0.0,
    ) -> None:
        """Make `count` plain runs and as many graph replays in each profile, within `seconds`.

        Inputs alternate, so that an output left over from the previous run cannot pass. `pause` is
        called between runs, and the seconds that it returns do not count.
        """
        by_profile = self._problem.workload.places
        for places in map(set, by_profile):
            if own := [index for index in indices if index in places]:
                self._repeat_alike(runner, own, count, seconds / len(by_profile), pause)

    def _repeat_alike(
        self,
        runner: Runner,
        indices: Sequence[int],
        count: int,
        seconds: float,
        pause: Callable[[], float],
    ) -> None:
        """Repeat the first of these samples, in turn with a few others of its shapes."""
        problem, outlines = self._problem, self._problem.samples.outlines
        alike = (i for i in indices if shapes_of(outlines[i]) == shapes_of(outlines[indices[0]]))
        cycle = list(islice(alike, _ALTERNATING))
        samples, expected = ({i: t[i] for i in cycle} for t in (problem.samples, problem.expected))
        decoy = _decoy(samples[cycle[0]]) if len(cycle) == 1 else None
        ways: dict[str, Callable[[Tensors], Tensors | None]]
        ways = {"plain": runner.run, "replays": runner.replay}
        for way, run in ways.items():
            done, deadline = 0, time.monotonic() + seconds / 2
            glitches = Glitches(problem.follow_picks)
            while done < count and (done < _FEWEST_REPEATS or time.monotonic() < deadline):
                index = cycle[done % len(cycle)]
                if decoy is not None and done % 2:
                    run(decoy)
                if (outputs := run(samples[index])) is None:
                    break
                outputs = self._add_repeat(index, outputs, expected[index])
                glitches.add(index, outputs, expected[index])
                done += 1
                deadline += pause()
                if self._findings.unstable:
                    break
            self._findings.unstable = self._findings.unstable or glitches.fault
            self._findings.runs[way] = min(done, self._findings.runs.get(way, done))

    def findings(self) -> Findings:
        """Return what all the runs so far show."""
        problem, findings = self._problem, self._findings
        findings.by_profile = self._readings_by_profile()
        findings.readings = self._combined_readings()
        self._score()
        findings.where = self._locator.where(self._readings)
        findings.made_up_errors = self._made_up_errors()
        if self._fault_at_scale and not _has_fault(findings.readings):
            unsafe = Reading(math.inf, math.inf, fault=self._fault_at_scale)
            findings.readings = dict.fromkeys(findings.readings, unsafe)
            findings.where, findings.made_up_errors = None, {}
        faulty = (index for index, readings in self._readings.items() if _has_fault(readings))
        findings.faulty = list(islice((i for i in faulty if i not in problem.unseen), _FAULTY_KEPT))
        findings.ties = sum(self._ties.values())
        self._count_items()
        return findings

    def _readings_by_profile(self) -> dict[int, Readings]:
        by_profile, checks = self._problem.workload.places, self._problem.error_checks
        readings = {}
        for number, places in enumerate(by_profile if len(by_profile) > 1 else ()):
            if own := [self._readings[index] for index in places if index in self._readings]:
                combined = over_samples(checks, own)
                readings[number] = {check.label: combined[check.label] for check in checks}
        return readings

    def _combined_readings(self) -> Readings:
        """Return each check's reading over all samples. A pooled error is its worst profile's.

        With a state, the RMS error is that of single steps, which is what the probes predict.
        """
        checks = self._problem.checks
        readings = over_samples(checks, list(self._readings.values()))
        for label, hardest in worst(self._findings.by_profile.values()).items():
            readings[label] = replace(readings[label], error=hardest.error)
        if self._single_steps:
            for label, single in over_samples(checks, self._single_steps).items():
                readings[label] = replace(readings[label], rms=single.rms)
        return readings

    def _count_items(self) -> None:
        """Record the searched items' largest errors, and how many held-out items miss a limit."""
        problem = self._problem
        searched, unseen = map(self._item_errors, (problem.items.searched, problem.items.unseen))
        for check, errors in zip(problem.checks, searched, strict=True):
            if np.isfinite(errors).all():
                self._findings.tails[check.label] = largest(errors)
        limits = np.array([[check.limit] for check in problem.checks])
        self._findings.exceeded = int((unseen > limits).any(axis=0).sum())

    def _made_up_errors(self) -> dict[str, End]:
        """Return the checks that do worse on a made-up input than on any sample, with its end."""
        made_up, ends = self._problem.workload.made_up, {}
        for label in (check.label for check in self._problem.error_checks if made_up):
            errors = {index: readings[label].error for index, readings in self._readings.items()}
            hardest = max(sorted(errors, key=made_up.__contains__), key=errors.__getitem__)
            if hardest in made_up:
                ends[label] = made_up[hardest]
        return ends

    def _score(self) -> None:
        """Score the task on the worst pass. Outputs that cannot be scored are a fault."""
        problem, findings = self._problem, self._findings
        if problem.scorer is None:
            return
        label = problem.checks[-1].label
        reading = findings.readings[label]
        if not reading.fault and not self._scoring_fault:
            try:
                scores = [problem.scorer.score(kept, problem.expected) for kept in self._passes]
            except InputError as failure:
                self._scoring_fault = str(failure)
            else:
                findings.task = max(scores, key=lambda score: score.drop)
        error = max(findings.task.drop, 0.0) if findings.task else math.inf
        findings.readings[label] = replace(
            reading, error=error, fault=reading.fault or self._scoring_fault
        )

    def _item_errors(self, samples: Iterable[int]) -> Array:
        """Return the errors of those samples' items, by check and item."""
        known = (self._by_item[index] for index in samples if index in self._by_item)
        return np.hstack([np.zeros((len(self._problem.checks), 0)), *known])

    def _add_repeat(self, index: int, outputs: Tensors, expected: Tensors) -> Tensors:
        """Judge a run unless it has the first one's bits, and return the outputs that count."""
        outputs = {name: outputs[name] for name in expected if name in outputs}
        first = self._first_outputs.setdefault(index, outputs)
        if first is not outputs and not changed(outputs, first):
            return first
        self.add(index, outputs)
        if fault := instability(outputs, first, expected, self._problem.follow_picks):
            self._findings.unstable = fault
        return outputs


def _with_rows(kept: Kept, rows: Mapping[Row, Any]) -> Kept:
    return {
        index: [rows.get((index, row), item) for row, item in enumerate(items)]
        for index, items in kept.items()
    }


def _has_fault(readings: Readings) -> bool:
    return any(reading.fault for reading in readings.values())


def _decoy(sample: Tensors) -> Tensors:
    """Return other inputs that the model surely accepts. Small arrays may hold sizes, and stay."""
    return {
        name: np.roll(array, 1, axis=-1) if array.size > 8 else array
        for name, array in sample.items()
    }
