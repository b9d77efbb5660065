"""The canonical form: a model in the spelling that runtimes do best, which the search works on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autotune.ir.infer import infer_types
from autotune.ir.layers import Layers
from autotune.ir.model import Model
from autotune.rewrites.base import Rewrite, Stage, rewrites_of
from autotune.spec.policy import Options, digest


def canonical_settings(options: Options) -> dict[str, Any]:
    """Return the settings of the canonical rewrites that `options` turn on, by name."""
    names = (rewrite.name for rewrite in rewrites_of(Stage.CANONICAL))
    return {name: options.rewrites[name] for name in names if name in options.rewrites}


def without_canonical(options: Options) -> Options:
    """Return `options` for the model as it was exported."""
    return options.changed(dict.fromkeys(canonical_settings(options)))


def layers_under(layers: Layers, options: Options) -> Layers:
    """Return the layers that a policy with these options names. `layers` may be of any form."""
    return canonical_form(layers, canonical_settings(options))


def canonical_form(layers: Layers, settings: Mapping[str, Any]) -> Layers:
    """Return the model after the rewrites that `settings` name. Each form is made only once."""
    original, key = layers.original, digest(settings)
    if not settings:
        return original
    if key not in original.forms:
        original.forms[key] = Layers(canonical_model(original, settings)[0], original)
    return original.forms[key]


def canonical_model(layers: Layers, settings: Mapping[str, Any]) -> tuple[Model, dict[str, Any]]:
    """Return the model after the rewrites, and the settings of those that changed it.

    Forms that begin with the same rewrites share those steps.
    """
    original = layers.original
    model, applied = original.model, dict[str, Any]()
    for rewrite in rewrites_of(Stage.CANONICAL):
        if rewrite.name not in settings:
            continue
        wanted = applied | {rewrite.name: settings[rewrite.name]}
        if (key := digest(wanted)) not in original.steps:
            original.steps[key] = canonical_step(rewrite, model, settings[rewrite.name])
        if original.steps[key] is not model:
            model, applied = original.steps[key], wanted
    return model, applied


def canonical_step(rewrite: Rewrite, model: Model, settings: Any) -> Model:
    """Apply one rewrite. The nodes that it adds are layers in their own right, with no origin."""
    rewritten = rewrite.rewritten(model, settings)
    if rewritten is not model:
        rewritten = replace(rewritten, origins={}, shapes={})
        infer_types(rewritten)
    return rewritten
