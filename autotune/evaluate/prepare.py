"""Turning what the user gave into a Problem: samples, a shape profile and the reference."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import numpy as np

from autotune.cpu.given_picks import after_picks
from autotune.cpu.session import CpuModel
from autotune.data import Dataset
from autotune.data.flags import format_profile, format_profiles
from autotune.evaluate.budget_checks import check_masks, refuse_nan, unchecked
from autotune.evaluate.gather import Gathered, Gatherer, scratch_folder
from autotune.evaluate.holdout.independent_items import (
    Items,
    batch_size,
    distinct_items,
    rows_are_independent,
)
from autotune.evaluate.holdout.shuffle_test import batches_are_alike
from autotune.evaluate.holdout.split import first_subset, held_out
from autotune.evaluate.inputs.profile_ends import cover_profiles
from autotune.evaluate.inputs.random_scales import RandomInputs
from autotune.evaluate.inputs.rebatching import rebatched
from autotune.evaluate.inputs.state import suggestion
from autotune.evaluate.problem import Problem
from autotune.evaluate.reference import Reference, run_on
from autotune.evaluate.tasks.labels import with_scorer
from autotune.evaluate.workload import Borrowed, Workload
from autotune.execute.scratch import Scratch
from autotune.ir.model import Model
from autotune.ir.selections import find_selections
from autotune.spec.budget import Budget, Check
from autotune.spec.caller import option
from autotune.spec.errors import DiskError, InputError, one_line
from autotune.spec.notices import Caution, Notice, Progress
from autotune.spec.policy import Profile
from autotune.spec.request import Request
from autotune.spec.summary import HELD_OUT_SHARE, MadeUp, Scales
from autotune.spec.summary import Data as DataSummary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Purpose:
    """What a command needs of its run."""

    may_simulate: bool = False
    """With no GPU, the `auto` back end simulates instead of failing."""
    parallel: bool = False
    """There is work for several workers."""
    builds_in_turn: bool = False
    """Engines are built one after another, so the workers share only work on the CPU."""
    hold_out: bool = False
    """Some samples are kept unseen, since a search or a calibration will fit the others."""
    ends: bool = True
    """Inputs are made up at the ends of the shape profile."""
    scales: bool = True
    """Random inputs are also checked at other scales."""


SEARCHING = Purpose(may_simulate=True, parallel=True, hold_out=True)


def prepare(
    request: Request,
    model: Model,
    budget: Budget,
    profiles: Sequence[Profile],
    purpose: Purpose,
    scratch: Scratch | None = None,
) -> Problem:
    """Return the problem that an engine for `model` is judged on.

    Large data is kept in `scratch`, or else in a folder that lasts as long as the problem.
    """
    budget, folder = budget.naming_axes(model.outputs), scratch_folder(scratch)
    checks, parts = budget.checks(model.outputs), budget.parts(model.outputs)
    gatherer = Gatherer(request, model, budget, folder)
    gathered, state = gatherer.gather(request.workload, profiles), gatherer.state
    if shapes := format_profiles(gathered.profiles):
        log.info(Progress.PROFILE(profile=shapes))

    divides = purpose.hold_out and not state.fed  # a stream's steps depend on all before them
    split = _divide(gathered.samples) if divides else _Split(list(range(len(gathered.samples))))
    warnings = [*gathered.warnings, *(_too_few(split) if divides else ())]
    if len(gathered.profiles) > 1 and purpose.ends and not (gathered.random or state.fed):
        split = _with_rebatched(split, gathered, model, gatherer.run, checks)
    ends = gathered.profiles if purpose.ends else [Profile()]
    split = _with_ends(split, gathered, ends, gatherer.run, checks)
    if split.spare:
        log.info(Progress.SUBSET(samples=len(split.searched)))

    problem = Problem(
        request.model_name,
        model,
        budget,
        checks,
        _workload(request, gathered, split),
        searched=range(len(split.searched)),
        unseen=range(len(split.order) - len(split.held), len(split.order)),
        state=state,
        runs_on_cpu=gatherer.runs_on_cpu,
        warnings=warnings,
    )
    check_masks(problem)
    if gathered.random and gathered.random.signals and purpose.scales:
        problem = _with_scales(problem, gathered.random)
    problem = with_scorer(problem, model.outputs)
    if problem.scorer is not None and purpose.ends:
        _check_scored(problem.workload, by_row=problem.scorer.by_row)
    if purpose.hold_out:
        problem = replace(problem, items=_items(problem, gatherer.run))
    if divides:
        problem = problem.with_warnings(suggestion(model.inputs, model.outputs))
    problem = _with_selections(problem, model, Dataset(folder))
    return problem.with_warnings(unchecked(parts, problem.expected, problem.follow_picks))


@dataclass(frozen=True)
class _Split:
    """Which samples serve what end, by their places as gathered."""

    searched: list[int]
    spare: list[int] = field(default_factory=list)
    held: list[int] = field(default_factory=list)
    distinct_held: int = 0
    made_up: dict[int, MadeUp] = field(default_factory=dict)
    borrowed: dict[int, Borrowed] = field(default_factory=dict)

    @property
    def order(self) -> list[int]:
        return [*self.searched, *self.spare, *self.held]


def _divide(samples: Dataset) -> _Split:
    """Hold some samples out, and start the search on a subset if the others are many."""
    held, distinct = held_out(samples)
    searched, spare = first_subset(samples, sorted(set(range(len(samples))).difference(held)))
    return _Split(searched, spare, held, distinct)


def _too_few(split: _Split) -> list[Notice]:
    """Return the warning that no sample could be held out, if that is so."""
    if split.held:
        return []
    has_copies = len(split.order) >= HELD_OUT_SHARE
    caution = Caution.FEW_DISTINCT_SAMPLES if has_copies else Caution.FEW_SAMPLES
    return [caution(least=HELD_OUT_SHARE)]


def _with_rebatched(
    split: _Split, gathered: Gathered, model: Model, run: Reference | None, checks: Sequence[Check]
) -> _Split:
    """Return a split in which each profile also runs the others' rows. Held-out rows stay so."""
    if run is None:
        return split
    borrowed = {}

    def extended(places: list[int]) -> list[int]:
        start = len(gathered.samples)
        own = gathered.samples.take(places)
        for batch, source in rebatched(own, model.inputs, gathered.profiles):
            try:
                outputs = run_on(run, batch, "another batch")
                refuse_nan(checks, outputs, "another batch")
            except InputError:  # these rows make no sense together
                continue
            borrowed[len(gathered.samples)] = source.moved(places)
            gathered.samples.append(batch)
            gathered.expected.append(outputs)
        return [*places, *range(start, len(gathered.samples))]

    searched, spare, held = map(extended, (split.searched, split.spare, split.held))
    return replace(split, searched=searched, spare=spare, held=held, borrowed=borrowed)


def _check_scored(workload: Workload, *, by_row: bool) -> None:
    """Refuse a profile that the task would not judge. Only a row's label follows it to another."""
    labelled = {*workload.given, *(workload.borrowed if by_row else ())}
    for profile, places in zip(workload.profiles, workload.places, strict=True):
        if labelled.isdisjoint(places):
            raise InputError(
                f"a task needs labelled samples in every profile, and {option('data')} has none "
                f"for {format_profile(profile.shapes)}"
            )


def _with_ends(
    split: _Split,
    gathered: Gathered,
    profiles: Sequence[Profile],
    run: Reference | None,
    checks: Sequence[Check],
) -> _Split:
    """Return a split that searches each end of `profiles`, starting with the shapes to time.

    A spare or held-out sample joins the search at an end where no input can be made up.
    """
    searched, made_up = cover_profiles(
        split.searched, gathered.samples, gathered.expected, profiles, run, checks
    )
    taken = set(searched)
    spare, held = ([i for i in rest if i not in taken] for rest in (split.spare, split.held))
    distinct = split.distinct_held - len(taken.intersection(split.held))
    return _Split(searched, spare, held, distinct, made_up, split.borrowed)


def _workload(request: Request, gathered: Gathered, split: _Split) -> Workload:
    """Return the workload, with its samples in the order of `split`."""
    order, count = split.order, len(gathered.own)
    is_users = request.workload.reference is not None or request.run_reference is not None
    data = DataSummary(
        kind="random" if gathered.random else "real",
        samples=count,
        held_out=split.distinct_held,
        reference="user" if is_users else "onnxruntime",
        made_up=tuple(split.made_up.values()),
    )
    places = np.argsort(order).tolist()
    return Workload(
        gathered.samples.take(order),
        gathered.expected.take(order),
        gathered.profiles,
        data,
        given=places[:count],
        own=gathered.own,
        continuing=gathered.continuing,
        made_up={places[index]: about.end for index, about in split.made_up.items()},
        borrowed={places[index]: rows.moved(places) for index, rows in split.borrowed.items()},
    )


def _with_scales(problem: Problem, random: RandomInputs) -> Problem:
    at_ends = [problem.samples[index] for index in problem.workload.made_up]
    at_ends += [sample for number, sample in problem.workload.timed_samples().items() if number]
    scales = random.at_scales(problem.layers, at_ends)
    checked = tuple(scale.name for scale in scales)
    about = Scales(budget=random.scale.name, checked=checked, inputs=tuple(random.signals))
    return replace(problem, scales=scales).described_as(scales=about)


def _items(problem: Problem, run: Reference | None) -> Items:
    """Return the items to count: rows where they are independent and alike, and else samples."""
    samples, given, rows = problem.samples, problem.given, {}
    sizes = (batch_size(problem.error_checks, problem.expected[index]) for index in given)
    batches = dict(zip(given, takewhile(bool, sizes), strict=False))
    if run is not None and len(batches) == len(given):
        largest = max(batches, key=batches.__getitem__)
        if batches[largest] > 1 and rows_are_independent(run, samples[largest], batches[largest]):
            rows = batches
    counted = distinct_items(samples, given, rows)
    searched = {index: counted[index] for index in problem.searched if index in counted}
    if rows and not batches_are_alike(samples, problem.expected, searched):
        rows, counted = {}, distinct_items(samples, given, {})
    return Items(bool(rows), counted, problem.searched, problem.unseen)


def _with_selections(problem: Problem, model: Model, inner: Dataset) -> Problem:
    """Return `problem` with the scores behind each pick, by which ties are told from mistakes."""
    if not problem.runs_on_cpu:
        return problem.with_warnings([Caution.NOT_PROBED()])
    if not (selections := find_selections(model)):
        return problem
    names = [spec.name for spec in after_picks(model, selections).inputs]
    names += [name for selection in selections for name in selection.operands]
    try:
        for tensors in map(CpuModel(model, names), problem.samples):
            inner.append({name: tensors[name] for name in names})
    except DiskError:
        raise
    except Exception as error:
        return problem.with_warnings([Caution.TIES_UNKNOWN(cause=one_line(error, 200))])
    return replace(problem, selections=selections, inner=inner)
