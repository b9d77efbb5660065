"""The account of a search: its history, baselines and front, and why each layer was raised."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from autotune.api.summarising import candidate, plain_layers
from autotune.errors import some
from autotune.search.history import Trial
from autotune.search.loop import Outcome
from autotune.search.seeds import true_label
from autotune.search.space import Space, Stock
from autotune.summary import Candidate, Layer

_NOTABLE_SHARE = 0.005
_LITTLE_LEFT = 0.9  # of the budget


def account(outcome: Outcome) -> dict[str, Any]:
    """The fields of a Summary that only a search has."""
    now, chosen = outcome.final, outcome.trial
    judged = {**now.history.trials, **{each.trial.key: each.trial for each in now.trials}}
    checks = now.setting.problem.checks
    for each in now.trials:  # a miss on the held-out samples stands
        if each.validated and each.trial.used(checks) <= 1 < each.validated.used(checks):
            judged[each.trial.key] = each.validated
    trials = {key: t.with_timing(now.history.timings.get(key)) for key, t in judged.items()}
    history = {key: _listed(outcome, t) for key, t in {**trials, chosen.key: chosen}.items()}
    slowest_first = sorted(now.trials, key=lambda each: -(each.trial.cost or math.inf))
    baselines = {each.stock: history[each.trial.key] for each in slowest_first}  # the best layout
    plain = [each for each in (*now.accepted, *now.within_budget) if not each.point.barriers]
    return {
        "winner": history[chosen.key],
        "history": tuple(history.values()),
        "baselines": {stock.value: baselines[stock] for stock in Stock if stock in baselines},
        "without_barriers": history[plain[0].trial.key]
        if plain and chosen.policy.barriers
        else None,
        "front": _front([history[each.trial.key] for each in now.candidates]),
        "trials": now.history.builds,
        "stop": outcome.stop,
        "noise_floor": now.setting.sensitivity.noise_floor,
        "layers": _layers(outcome),
    }


def cautions(outcome: Outcome) -> Iterator[str]:
    """The layers that builds failed on, and why a winner may yet miss the budget."""
    setting, acceptance = outcome.final.setting, outcome.final.acceptance
    checks, space = setting.problem.checks, setting.space
    for form, column in zip(space.formats, outcome.final.failures.unbuildable.T, strict=True):
        if names := [group.name for group in itertools.compress(space.groups, column)]:
            yield (
                f"a build fails with {some(names)} in {form.name}, or with a layer that takes its "
                "type from there, so the search avoided that"
            )
    if not outcome.met:
        return
    used = outcome.trial.used(checks)
    if acceptance.is_risky(outcome.chosen):
        yield (
            f"the winner uses {used:.0%} of the budget, and this model's largest error rests on a "
            "few values, so other inputs may well exceed it; a steadier --metric or a larger "
            "--margin makes that less likely"
        )
    elif used > _LITTLE_LEFT or not acceptance.accepts(outcome.chosen):
        yield f"the winner uses {used:.0%} of the budget, which leaves little for other data"
    for check in checks:
        if check.limit < (floor := setting.sensitivity.noise_floor.get(check.label, 0)):
            yield (
                f"the budget on {check.label} is tighter than fp32's own rounding noise for this "
                f"model (noise floor about {floor:.2g}), so another build may well miss it"
            )


def _listed(outcome: Outcome, trial: Trial) -> Candidate:
    setting = outcome.final.setting
    label = true_label(trial.label, setting.space.place(trial).stock)
    own = trial.model_dump(include={"number", "cost", "reused"})
    return candidate(setting.problem, trial, label).model_copy(update=own)


def _front(candidates: list[Candidate]) -> tuple[int, ...]:
    front, least = [], math.inf
    for each in sorted(candidates, key=lambda c: (c.cost or 0, c.budget_used or 0)):
        if each.budget_used is not None and each.budget_used < least:
            front.append(each.number)
            least = each.budget_used
    return tuple(front)


def _layers(outcome: Outcome) -> list[Layer]:
    setting = outcome.final.setting
    space, found = setting.space, setting.sensitivity
    shares = found.shares()
    shares[shares == 1] /= max((shares == 1).sum(), 1)  # each of them ruins the result alone
    layers = []
    for layer in plain_layers(setting.problem, outcome.trial.policy):
        g = space.group_of[layer.name]
        share = float(shares[g]) / len(space.groups[g].layers) if found.probed else None
        reason = layer.reason and _reason(outcome, space, g, shares[g])
        layers.append(layer.model_copy(update={"share": share, "reason": reason}))
    return layers


def _reason(outcome: Outcome, space: Space, g: int, share: float) -> str:
    """Why group `g` is not in fp16."""
    now, fp16 = outcome.final, space.index["fp16"]
    if space.groups[g].name in space.constraints.pins:
        return "pinned"
    if not space.allowed[g, fp16]:
        return "fp16 is not available"
    for fault in now.setting.sensitivity.groups[g].out_of_range.values():
        return f"{fault}s in fp16"
    if not now.setting.prior.in_range[g, fp16]:
        return "gives a NaN or an infinity in fp16"
    if now.failures.unbuildable[g, fp16]:
        return "the build fails otherwise"
    if now.repairs.miscompiled[g].any():
        return "the runtime miscompiles it otherwise"
    if not now.setting.sensitivity.probed:
        return "lowers the error"
    if share >= min(_NOTABLE_SHARE, 1 / len(space.groups)):  # no share is large among many
        return "a notable source of fp16's error"
    return "cheap to raise, or saves a Cast"
