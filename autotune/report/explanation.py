"""The output of `explain`."""

from __future__ import annotations

import math

from rich.console import Console

from autotune.report.page import Page
from autotune.report.where import lost_in_printing, padding_advice, worst_sample
from autotune.spec.errors import some
from autotune.spec.explanation import Explanation, Stage
from autotune.spec.trace import InnerError, Trace

_PLOT_WIDTH = 72
_MARKS = "_.-#!"
_HEADLINES: dict[Stage | None, str] = {
    None: "No stage is at fault",
    "export": "The export is at fault",
    "runtime": "The runtime is at fault",
    "precision": "The precision is at fault",
    "caller": "The code that calls the engine is at fault",
}
_COMPARED: dict[Stage, str] = {
    "export": "ONNX model",
    "runtime": "fp32 engine",
    "precision": "engine or policy",
    "caller": "your outputs",
}


def print_explanation(explanation: Explanation, top: int, console: Console) -> None:
    """Print the diagnosis, and then the measurements behind it."""
    page = Page(console)
    _print_diagnosis(explanation, page)
    page.gap()
    _print_steps(explanation, page)
    page.gap()
    _print_errors(explanation, page)
    if (trace := explanation.diagnosis.trace) and trace.by_depth:
        page.gap()
        _print_depth(trace, page)
    if explanation.diagnosis.stage not in ("export", "caller"):
        page.gap()
        _print_layers(explanation, top, page)


def _print_diagnosis(explanation: Explanation, page: Page) -> None:
    diagnosis = explanation.diagnosis
    cause = "" if diagnosis.cause in (None, "unknown") else f": {diagnosis.cause}"
    how = "" if explanation.measured else " (engines are simulated)"
    page.say(f"{_HEADLINES[diagnosis.stage]}{cause}{how}", "bold")
    page.say(" ".join(diagnosis.evidence), indent=2)
    notes = worst_sample, lost_in_printing, padding_advice
    if place := " ".join(filter(None, (note(explanation.where) for note in notes))):
        page.say(place, indent=2)
    if diagnosis.advice:
        page.gap()
        page.say(diagnosis.advice + " Next, run:" * bool(diagnosis.next_command))
    if diagnosis.next_command:
        page.verbatim(f"  {diagnosis.next_command}", "bold")


def _print_steps(explanation: Explanation, page: Page) -> None:
    page.say("Largest difference at each stage", "bold")
    before = "reference" if explanation.data.reference == "user" else _COMPARED["export"]
    for step in explanation.steps:
        figures = (f"{label} {_figure(explanation, label, e)}" for label, e in step.errors.items())
        page.say(
            f"{step.stage}, {before} to {_COMPARED[step.stage]}: {', '.join(figures)}", indent=2
        )
        before = _COMPARED[step.stage]


def _figure(explanation: Explanation, label: str, error: float | None) -> str:
    if error is None:
        return "NaN, infinite or misshapen"
    return f"{error:.0f} values differ" if label in explanation.exact else f"{error:.3g}"


def _print_errors(explanation: Explanation, page: Page) -> None:
    how = f"on {explanation.environment.gpu}" if explanation.measured else "simulated"
    inputs = ", on random inputs" if explanation.data.kind == "random" else ""
    page.say(f"Error by output ({how}{inputs})", "bold")
    for label, error in explanation.errors.items():
        floor = explanation.noise_floor.get(label)
        noise = "" if floor is None else f" (fp32 noise floor about {floor:.2g})"
        page.say(f"{label}: {_figure(explanation, label, error)}{noise}", indent=2)


def _print_depth(trace: Trace, page: Page) -> None:
    """Plot each layer's own error, with the worst of several layers in a column if need be."""
    step = math.ceil(len(trace.by_depth) / _PLOT_WIDTH)
    marks = list(map(_mark, trace.by_depth))
    columns = (max(marks[start : start + step]) for start in range(0, len(marks), step))
    page.say(f"Error by depth, from the first of {len(marks)} layers to the last", "bold")
    page.verbatim("  " + "".join(_MARKS[mark] for mark in columns))
    page.say("_ . - grow within what the precision explains, # is beyond it, ! is a NaN", "dim", 2)


def _mark(inner: InnerError) -> int:
    if inner.error is None:
        return len(_MARKS) - 1
    return sum(inner.error > inner.tolerance * share for share in (0.01, 0.1, 1))


def _print_layers(explanation: Explanation, top: int, page: Page) -> None:
    if not explanation.layers:
        page.say("No layer adds more than fp32's own rounding.")
        return
    error = "rounding error" if explanation.diagnosis.stage == "runtime" else "error"
    page.say(f"Layers by their share of the {error} (shares are simulated)", "bold")
    for rank, layer in enumerate(explanation.layers[:top], 1):
        share = "" if layer.share is None else f"{layer.share:.1%}, "
        kind = ", ".join(filter(None, (layer.operator, layer.module, layer.precision)))
        page.verbatim(f"{rank:3}. {layer.layer} ({kind})")
        page.say(f"{share}{layer.cause}: {layer.detail}", indent=5)
        if layer.raise_with:
            readers = some(layer.raise_with, len(layer.raise_with))
            page.say(f"raise it together with what reads it: {readers}", "dim", 5)
        if layer.kernel is not None:
            page.say(f"kernel {layer.kernel}, reading {', '.join(layer.kernel_types)}", "dim", 5)
    if len(explanation.layers) > top:
        page.say(f"and {len(explanation.layers) - top} more; see --top or --json", indent=5)
