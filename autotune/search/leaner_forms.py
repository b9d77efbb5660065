"""Trying the best policy without each rewrite that may cost time.

What a rewrite costs depends on the precisions. One that saves a copy before a fused fp16 attention
may only add a kernel to a compensated one, so fp16 alone cannot judge it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from autotune.rewrites import Stage, rewrites_of
from autotune.rewrites.canonical import canonical_model, canonical_settings
from autotune.search.assessment import Assessment
from autotune.search.history import Origin, Proposal
from autotune.search.space import Space
from autotune.spec.policy import Policy


def doubtful_rewrites(space: Space) -> list[str]:
    """Return the rewrites that are worth a build without them, the last one first."""
    if not space.traits.timed or space.capabilities.builds_use_gpu:  # Such builds take minutes.
        return []
    applied = [r for r in rewrites_of(Stage.CANONICAL) if r.settings_in(space.base)]
    return [rewrite.name for rewrite in reversed(applied) if rewrite.adds_kernels]


def leaner_policies(assessment: Assessment, pending: Iterable[Policy]) -> Iterator[Proposal]:
    """Yield the best policy without each doubtful rewrite that no such trial has yet left out."""
    best, space = assessment.best, assessment.setup.space
    if best is None or best.point.barriers:  # Barriers name the tensors of one form.
        return
    leaner = (
        t.policy for t in assessment.history.trials.values() if t.origin is Origin.LEANER_FORM
    )
    policy = best.trial.policy
    forms = [canonical_settings(known.options) for known in (policy, *leaner, *pending)]
    for name in doubtful_rewrites(space):
        if all(name in form for form in forms):
            rest = {other: settings for other, settings in forms[0].items() if other != name}
            lean = space.in_form(canonical_model(space.layers, rest)[1])
            yield Proposal(lean.policy(lean.point(policy)), Origin.LEANER_FORM, f"without {name}")
