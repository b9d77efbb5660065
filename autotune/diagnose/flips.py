"""Tracing a pick that flips inside the model, as a router's does, to the layers that score it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from autotune.cpu.given_picks import with_given_picks
from autotune.cpu.session import CpuModel
from autotune.diagnose.case import Case
from autotune.diagnose.cure import raised
from autotune.diagnose.outputs import as_simulated, judged
from autotune.evaluate.engines.measurement import Measurement
from autotune.evaluate.original_run import is_the_graphs_fault
from autotune.evaluate.problem import Problem
from autotune.ir.excerpts import Ancestry
from autotune.ir.selections import Rule, Selection, find_selections
from autotune.search.repair import Untested, fewest
from autotune.spec.explanation import Clue, Finding
from autotune.spec.metrics import difference
from autotune.spec.policy import Policy
from autotune.spec.tensors import Array, Tensors

_MOST = 0.5  # of the error
_MOST_SIMULATIONS = 32
_TRACED_SAMPLES = 8


class _Picks:
    """Simulates policies with every pick held at the original's, so that no flip echoes on."""

    def __init__(self, problem: Problem, selections: Sequence[Selection]) -> None:
        self.problem, self.selections = problem, selections
        self._scores = [selection.scores for selection in selections]
        names = [selection.picks for selection in selections]
        self._run_original = CpuModel(problem.layers.model, [*names, *self._scores])
        runs = map(self._run_original, problem.samples)
        self._original = [{name: tensors[name] for name in names} for tensors in runs]

    def simulate(self, policy: Policy, indices: Iterable[int]) -> Iterator[Tensors]:
        """Yield each sample's outputs, with what each selection would have picked itself."""
        held = with_given_picks(as_simulated(self.problem.layers, policy), self.selections)
        run = CpuModel(
            held, [*self._scores, *(selection.own_picks for selection in self.selections)]
        )
        return (run(self.problem.samples[index] | self._original[index]) for index in indices)

    def flips(self, policy: Policy, indices: Sequence[int]) -> dict[str, list[int]]:
        """Return, by node, the samples on which it picks other elements, in whatever order."""
        flips = defaultdict(list)
        for index, outputs in zip(indices, self.simulate(policy, indices), strict=True):
            for selection in self.selections:
                own, original = outputs[selection.own_picks], self._original[index][selection.picks]
                if not np.array_equal(_unordered(selection, own), _unordered(selection, original)):
                    flips[selection.node.name].append(index)
        return flips

    def near_flips(self, policy: Policy, indices: Sequence[int]) -> dict[str, list[int]]:
        """Return, by node, the samples on which rounding moves the scores by a pick's whole lead.

        A GPU rounds at other places than the simulation, so it may flip any of those.
        """
        flips = defaultdict(list)
        for index, outputs in zip(indices, self.simulate(policy, indices), strict=True):
            original = self._run_original(self.problem.samples[index])
            for selection in (chosen for chosen in self.selections if chosen.rule is Rule.RANK):
                moved = difference(outputs[selection.scores], original[selection.scores])
                if _least_lead(selection, original) < 2 * moved.max(initial=0):
                    flips[selection.node.name].append(index)
        return flips


def flip_findings(case: Case, measurement: Measurement, ranked: Sequence[Finding]) -> list[Finding]:
    """Return the selections that flip and the layers to blame, if they make most of the error."""
    problem, selections = case.problem, find_selections(case.layers.model, hidden=True)
    if not selections or not problem.runs_on_cpu:
        return []
    try:
        picks = _Picks(problem, selections)
        without_flips = judged(problem, picks.simulate(case.policy, problem.given))
        if case.size_of(without_flips) >= _MOST * case.size_of(measurement):
            return []
        return _traced(case, picks, ranked)
    except Exception as error:
        if is_the_graphs_fault(error):
            return []
        raise


def _traced(case: Case, picks: _Picks, ranked: Sequence[Finding]) -> list[Finding]:
    """Return each selection that flips, and the fewest layers whose raising stops those flips."""
    given = case.problem.given
    find, clue = picks.flips, Clue.PICKS_FLIP
    if not (flips := find(case.policy, given)):
        find, clue = picks.near_flips, Clue.PICKS_MAY_FLIP
        flips = find(case.policy, given)
    flipping = [selection for selection in picks.selections if selection.node.name in flips]
    samples = sorted({index for indices in flips.values() for index in indices})[:_TRACED_SAMPLES]
    operands = {name for chosen in flipping for name in chosen.operands}
    feeding = {node.name for node in Ancestry(case.layers.model.proto.graph.node).of(operands)}
    by_rank = dict.fromkeys([*(finding.layer for finding in ranked), *case.precisions])
    suspects = [name for name in by_rank if name in feeding and name in case.precisions]
    simulations = itertools.count(1)

    def holds(names: Sequence[str]) -> bool:
        if next(simulations) > _MOST_SIMULATIONS:
            raise Untested
        return flips.keys().isdisjoint(find(raised(case.policy, names), samples))

    findings = []
    for selection in flipping:
        numbers = [given.index(index) for index in flips[selection.node.name]]
        detail = clue(scores=selection.scores, samples=numbers)
        findings.append(case.finding(selection.node.name, "tie", detail))
    scoring = fewest(suspects, holds) if suspects and holds(suspects) else []
    return findings + [case.finding(name, "tie", Clue.MAKES_SCORES()) for name in scoring]


def _least_lead(selection: Selection, tensors: Tensors) -> float:
    """Return the smallest gap, in any list, between the last score picked and the next."""
    scores = np.sort(np.moveaxis(tensors[selection.scores], selection.axis, -1).astype(np.float64))
    scores = scores[..., ::-1] if selection.largest else scores
    count = (
        tensors[selection.picks].shape[selection.axis] if selection.node.op_type == "TopK" else 1
    )
    return float(np.abs(np.diff(scores[..., count - 1 : count + 1])).min(initial=np.inf))


def _unordered(selection: Selection, picks: Array) -> Array:
    if selection.rule is Rule.SUPPRESSION:
        return np.unique(picks, axis=0)
    return np.sort(picks, selection.axis) if selection.node.op_type == "TopK" else picks
