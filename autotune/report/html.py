"""report.html: one file that works offline."""

from __future__ import annotations

from collections import Counter
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from autotune.report import breakdown, candidates, evidence, figures, findings, verdict
from autotune.report.chart import front_svg
from autotune.report.commands import command_or_obstacle, onnxruntime_snippet
from autotune.report.comparison import compare
from autotune.report.glossary import glossary
from autotune.report.headline import headline
from autotune.report.where import by_sample_svg
from autotune.spec.quoting import plain
from autotune.spec.summary import Summary

_COMMAND_IN_VIEW = 800


@cache
def page_template() -> Template:
    """Return the page's template, which takes longer to compile than to fill."""
    templates = Environment(
        loader=PackageLoader("autotune.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else plain(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["breakable"] = _breakable
    return templates.get_template("report.html")


def render(summary: Summary) -> str:
    """Return the whole page."""
    layers = sorted(
        summary.layers, key=lambda x: (-1 if x.share is None else -x.share, x.precision == "fp16")
    )
    command, obstacle = command_or_obstacle(summary)
    return page_template().render(
        summary=summary,
        candidates=candidates,
        evidence=evidence,
        figures=figures,
        findings=findings,
        verdict=verdict,
        result=candidates.outcome(summary),
        comparison=compare(summary),
        chart=Markup(front_svg(summary)) if summary.history else None,
        by_sample=_by_sample(summary),
        layers=layers,
        largest_share=max((layer.share or 0 for layer in layers), default=0),
        layers_in_view=breakdown.FEW_LAYERS,
        roles=breakdown.by_role(layers),
        operators=breakdown.by_operator(layers),
        blocks=breakdown.by_block(summary.layers),
        largest_first=breakdown.largest_first,
        headline=headline(summary),
        glossary=glossary(summary, trials=True),
        precisions=Counter(layer.precision for layer in layers).most_common(),
        command=command,
        obstacle=obstacle,
        command_in_view=_COMMAND_IN_VIEW,
        snippet=onnxruntime_snippet(summary).splitlines(),
        environment=_environment(summary),
    )


def _by_sample(summary: Summary) -> Markup | None:
    if (where := summary.where) is None or len(where.by_sample) < 2:
        return None
    return Markup(by_sample_svg(where.by_sample, summary.budget[where.label]))


def _breakable(name: str) -> Markup:
    """Let a long name wrap at its slashes."""
    return Markup("/<wbr>").join(plain(name).split("/"))


def _environment(summary: Summary) -> list[tuple[str, object]]:
    where, options = summary.environment, summary.options
    facts: dict[str, object] = {
        "Back end": summary.backend,
        "Runtime": f"{where.runtime} {where.version}",
        "GPU": where.gpu,
        "Compute capability": where.compute_capability,
        "Driver": where.driver,
        "NVIDIA_TF32_OVERRIDE": where.tf32_override,
    }
    if summary.command != "verify":
        facts["TF32"] = "allowed" if options.tf32 else "not allowed"
        facts["Optimisation level"] = options.optimization_level
        facts["Build route"] = options.build_route
    if summary.backend == "onnxruntime":
        facts |= {"Layout": options.layout, "Fusions": options.fusions}
    for number, profile in enumerate(options.all_profiles):
        where_in = f" in profile {number}" if options.profiles else ""
        for name, shapes in profile.shapes.items():
            facts[f"Shapes of {name}{where_in}"] = (
                f"{list(shapes.min)} to {list(shapes.max)}, timed at {list(shapes.opt)}"
            )
    by_user = summary.data.reference == "user"
    facts |= {
        "Plugins": ", ".join(summary.plugins) or None,
        "Reference": "your expected outputs" if by_user else "the original model, on the CPU",
        "Search ended": summary.stopped,
        "Took": f"{summary.seconds:,.1f} s",
        "autotune": summary.autotune,
    }
    return [(name, value) for name, value in facts.items() if value is not None]
