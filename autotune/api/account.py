"""The account of a search: its history, baselines and front, and why each layer was raised."""

from __future__ import annotations

import math
from typing import Any

from autotune.api.verdict import candidate, plain_layers
from autotune.search.finals import Finals
from autotune.search.records import Record
from autotune.search.space import CHOICES, STOCK
from autotune.search.tuner import Tuner
from autotune.summary import Candidate, Layer

_NOTABLE_SHARE = 0.005


def account(finals: Finals, chosen: Record) -> dict[str, Any]:
    """The fields of a Summary that only a search has."""
    tuner, beliefs = finals.tuner, finals.tuner.beliefs
    problem = tuner.problem
    records = [
        chosen if record.key == chosen.key else record.with_timing(finals.timings.get(record.key))
        for _, record in beliefs.trials
    ]
    history = {record.key: candidate(problem, record) for record in records}
    baselines: dict[str, Candidate] = {}
    for each in sorted(history.values(), key=lambda c: c.cost or math.inf):
        if each.label in STOCK:
            baselines.setdefault(each.label, each)  # each in its best layout
    plain = [r for r in beliefs.passing() if not r.policy.barriers and chosen.policy.barriers]
    return {
        "history": tuple(history.values()),
        "baselines": {label: baselines[label] for label in STOCK if label in baselines},
        "without_barriers": history[plain[0].key] if plain else None,
        "front": _front([history[record.key] for record in beliefs.candidates()]),
        "trials": tuner.trials.count,
        "stopped": tuner.stopped,
        "noise_floor": beliefs.sensitivity.noise_floor,
        "layers": _layers(tuner, chosen),
    }


def _front(candidates: list[Candidate]) -> tuple[int, ...]:
    front, least = [], math.inf
    for each in sorted(candidates, key=lambda c: (c.cost or 0, c.budget_used or 0)):
        if each.budget_used is not None and each.budget_used < least:
            front.append(each.number)
            least = each.budget_used
    return tuple(front)


def _layers(tuner: Tuner, chosen: Record) -> list[Layer]:
    beliefs, space = tuner.beliefs, tuner.space
    found, fp16 = beliefs.sensitivity, CHOICES.index("fp16")
    notable = min(_NOTABLE_SHARE, 1 / max(len(space.groups), 1))  # no share is large among many
    about: dict[str, tuple[float | None, str]] = {}
    shares = found.shares()
    shares[shares == 1] /= max((shares == 1).sum(), 1)  # each of them ruins the result alone
    for g, (group, probe, share) in enumerate(zip(space.groups, found.groups, shares, strict=True)):
        if group.name in space.constraints.pins or not space.allowed[g, fp16]:
            reason = "pinned" if group.name in space.constraints.pins else "fp16 is not available"
        elif probe.out_of_range:
            reason = f"{next(iter(probe.out_of_range.values()))}s in fp16"
        elif not beliefs.errors.usable[g, fp16]:
            reason = "gives a NaN or an infinity in fp16"
        elif beliefs.miscompiled[g].any():
            reason = "the runtime miscompiles it otherwise"
        elif not found.probed:
            reason = "lowers the error"
        elif share >= notable:
            reason = "a notable source of fp16's error"
        else:
            reason = "cheap to raise, or saves a Cast"
        for layer in group.layers:
            own = float(share) / len(group.layers) if found.probed else None
            about[layer.node.name] = own, reason
    return [
        layer.model_copy(
            update={"share": about[layer.name][0], "reason": layer.reason and about[layer.name][1]}
        )
        for layer in plain_layers(tuner.problem, chosen.policy)
    ]
