"""The original model on the CPU, which every engine is judged against."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from autotune.errors import InputError, one_line
from autotune.graph.cpu import CpuModel, cpu_session, run_session
from autotune.graph.load import ModelSource
from autotune.graph.model import Model
from autotune.graph.weights import Extent
from autotune.tensors import Tensors

Reference = Callable[[Tensors], Tensors]


def open_reference(
    source: ModelSource, model: Model, sample: Tensors, required: bool
) -> Reference | None:
    """The user's own file where possible, so that the reference owes nothing to this package."""
    external = any(isinstance(weight.source, Extent) for weight in model.weights.values())
    try:
        run: Reference
        if external or not isinstance(source, str | os.PathLike):
            run = CpuModel(model)
        else:
            run = partial(run_session, cpu_session(str(Path(source))))
        if not required:
            run(sample)
    except Exception as error:
        if not required:
            return None
        raise InputError(
            f"ONNX Runtime cannot load the model to compute the reference: {one_line(error)}. "
            "If it uses a plugin, give your own expected outputs with --reference"
        ) from None
    return run


def run_on(run: Reference, sample: Tensors, which: str) -> Tensors:
    try:
        return run(sample)
    except Exception as error:
        raise InputError(f"the original model fails on {which}: {one_line(error)}") from None
