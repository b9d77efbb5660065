"""What was changed in the model and why, summed up for a reader who has a few lines."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from autotune.report import safeguards
from autotune.report.breakdown import is_raised
from autotune.report.candidates import weakly_typed
from autotune.report.figures import count, mix
from autotune.report.findings import applied_rewrites
from autotune.rewrites import Stage
from autotune.spec.formats import quantised
from autotune.spec.summary import LayerSummary, Summary

_PURPOSES = {
    Stage.SPEED: "for speed",
    Stage.CANONICAL: "for accuracy or simplicity",
    Stage.WORKAROUND: "to avoid faulty kernels",
}


def rewrites_by_purpose(summary: Summary, *, named: bool) -> str | None:
    """Return what the rewrites were for, with their names or only their number."""
    applied, parts = applied_rewrites(summary), []
    for stage, purpose in _PURPOSES.items():
        if names := [rewrite.name for rewrite in applied if rewrite.stage is stage]:
            parts.append(
                f"{purpose} ({', '.join(names) if named else count(len(names), 'rewrite')})"
            )
    return f"Rewritten {' and '.join(parts)}." if parts else None


def safeguards_in_brief(summary: Summary) -> str | None:
    if summary.options.fp16_flag:
        return "This is the original graph, and TensorRT chose each layer's precision."
    names = [safeguards.SHORT_NAMES[safeguard] for safeguard in summary.safeguards]
    return f"Safeguards that a stock build lacks: {', '.join(names)}." if names else None


def barriers_in_brief(summary: Summary) -> str | None:
    if not summary.barriers:
        return None
    outputs = count(len(summary.barriers), "extra output")
    return f"Barriers break fusion with {outputs}, which autotune.load binds for you."


def quantised_layers(summary: Summary) -> str | None:
    layers = summary.layers
    lowered = Counter(layer.precision for layer in layers if quantised([layer.precision]))
    return f"Quantised: {mix(lowered)}, of {count(len(layers), 'layer')}" if lowered else None


def raised_layers(summary: Summary) -> str | None:
    """Return how many layers were raised from fp16, or that none was."""
    if not summary.layers:
        return None
    if raised := sum(map(is_raised, summary.layers)):
        return f"Raised from fp16: {raised:,} of {count(len(summary.layers), 'layer')}"
    other = "other " if quantised_layers(summary) else ""
    verb = "may run" if weakly_typed(summary) else "is"
    exception = ", apart from the safeguards" if summary.safeguards else ""
    return f"Every {other}layer {verb} in fp16{exception}."


def raised_roles(summary: Summary) -> str:
    """Return the commonest roles of the raised layers, as in `12 softmax, 12 QKV and 3 more`."""
    return mix(
        Counter(layer.role or layer.operator for layer in filter(is_raised, summary.layers)), 2
    )


def raised_by_role(summary: Summary, most: int) -> list[str]:
    """Return a line for each of the `most` weightiest roles that were raised, and for the rest."""
    roles: defaultdict[str, list[LayerSummary]] = defaultdict(list)
    for layer in filter(is_raised, summary.layers):
        roles[layer.role or layer.operator].append(layer)
    ranked = sorted(roles.items(), key=lambda role: (-_weight(role[1]), -len(role[1])))
    if len(ranked) == most + 1:  # the line that sums up the rest may as well name it
        most += 1
    lines = [_role(name, layers) for name, layers in ranked[:most]]
    if rest := {name: len(layers) for name, layers in ranked[most:]}:
        lines.append(f"also {mix(rest, 3)}")
    return lines


def _weight(layers: Iterable[LayerSummary]) -> float:
    """Return their share of fp16's error. A layer that overflows has no share, and counts as 1."""
    return sum(1 if layer.share is None else layer.share for layer in layers)


def _role(name: str, layers: list[LayerSummary]) -> str:
    precisions = " or ".join(dict.fromkeys(layer.precision for layer in layers))
    reasons = Counter(layer.reason for layer in layers)
    ((reason, number),) = reasons.most_common(1)
    text = f"{len(layers):,} {name} in {precisions}"
    if reason is None:
        return text
    return (
        f"{text}: {reason}" if number == len(layers) else f"{text}: {reason} ({number:,} of them)"
    )
