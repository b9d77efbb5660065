"""The commands that only look: `verify`, `explain` and `doctor`."""

from __future__ import annotations

import dataclasses
import json as jsonlib
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from autotune.api import explaining, verifying
from autotune.api.doctor import examine_machine
from autotune.cli import console
from autotune.cli import options as o
from autotune.errors import InputError
from autotune.report.explanation import print_explanation


def verify(
    engine: Annotated[
        Path | None,
        typer.Argument(help="An engine, a tuned .onnx or a folder of results.", metavar="[ENGINE]"),
    ] = None,
    model: Annotated[Path | None, typer.Option(help="The original model.", metavar="FILE")] = None,
    policy: Annotated[
        Path | None, typer.Option(help="Take the budget and options from here.", metavar="FILE")
    ] = None,
    outputs: Annotated[
        str | None, typer.Option(help="Judge these outputs instead of an engine.", metavar="PATH")
    ] = None,
    max_err: o.MaxErr = None,
    metric: o.Metric = None,
    tie_tol: o.TieTol = None,
    data: o.Data = None,
    reference: o.Reference = None,
    shapes: o.Shapes = None,
    min_shapes: o.MinShapes = None,
    opt_shapes: o.OptShapes = None,
    max_shapes: o.MaxShapes = None,
    seed: o.Seed = 0,
    backend: o.Backend = "auto",
    device: o.Device = 0,
    plugins: o.Plugins = None,
    save_golden: Annotated[
        Path | None, o.output("Write the inputs and expected outputs here.", "DIR")
    ] = None,
    json: o.Json = False,
) -> None:
    """Check any engine, or outputs made elsewhere, against the model or saved outputs."""
    flags = shapes, min_shapes, opt_shapes, max_shapes
    truth = verifying.Truth(
        model, data, reference, max_err or None, metric, tie_tol, flags, policy, seed
    )
    if engine is None and outputs is None and save_golden is None:
        raise InputError("give an ENGINE to check, --outputs to judge, or --save-golden")
    summary = None
    with console.progress():
        if engine is not None and outputs is None:
            summary = verifying.verify_engine(
                engine,
                truth,
                backend=backend,
                device=device,
                plugins=plugins or (),
                golden=save_golden,
            )
        else:
            if save_golden is not None:
                verifying.save_golden(save_golden, truth)
            if outputs is not None:
                summary = verifying.verify_outputs(outputs, truth)
    if summary is None:
        console.say(f"Wrote the inputs and expected outputs to {save_golden}")
        return
    console.show(summary, [save_golden] if save_golden else [], json)
    raise typer.Exit(0 if summary.met else 1)


def explain(
    model: o.Model,
    policy: Annotated[
        Path | None, typer.Option(help="The policy to explain (default: fp16).", metavar="FILE")
    ] = None,
    max_err: o.MaxErr = None,
    data: o.Data = None,
    reference: o.Reference = None,
    shapes: o.Shapes = None,
    min_shapes: o.MinShapes = None,
    opt_shapes: o.OptShapes = None,
    max_shapes: o.MaxShapes = None,
    seed: o.Seed = 0,
    backend: o.Backend = "auto",
    device: o.Device = 0,
    plugins: o.Plugins = None,
    top: Annotated[int, o.output("How many layers to show (default 10).", "N")] = 10,
    json: o.Json = False,
) -> None:
    """Rank the layers by their share of the error, each with its cause."""
    with console.progress():
        found = explaining.explain(
            model,
            policy,
            data=data,
            reference=reference,
            max_err=max_err or None,
            shapes=(shapes, min_shapes, opt_shapes, max_shapes),
            backend=backend,
            seed=seed,
            device=device,
            plugins=plugins or (),
        )
    if json:
        print(found.model_dump_json(indent=2))
    else:
        print_explanation(found, max(top, 1), Console())


def doctor(json: o.Json = False) -> None:
    """Say what can run on this machine, and how to get the rest."""
    health = examine_machine()
    if json:
        print(jsonlib.dumps(dataclasses.asdict(health), indent=2))
    else:
        print(f"autotune {health.autotune} on Python {health.python}")
        print(f"NVIDIA GPU: {'found' if health.has_gpu else 'none found'}")
        print("Packages:", ", ".join(f"{name} {v}" for name, v in health.packages.items()))
        for backend in health.backends:
            state = "works" if backend.works else "unavailable"
            print(f"\n{backend.name}: {state} ({backend.detail})")
            if backend.remedy:
                print(f"  To get it: {backend.remedy}")
        for warning in health.warnings:
            print(f"\nWarning: {warning}")
        print(f"\n--backend auto will {f'use {health.auto}' if health.auto else 'fail'}.")
    raise typer.Exit(0 if health.auto else 3)
