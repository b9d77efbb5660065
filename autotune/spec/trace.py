"""What a look inside a faulty engine showed, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from autotune.spec.policy import Options
from autotune.spec.summary import Environment, Recipe
from autotune.spec.tensors import Tensors


class InnerError(BaseModel):
    """Says how far a layer's result is from what its own inputs on the GPU should give."""

    layer: str
    operator: str
    tensor: str
    error: float | None
    """The RMS error, relative to the tensor's RMS size; null for a NaN or an infinity."""
    tolerance: float
    """The most that its precision explains."""
    unseen: tuple[str, ...] = ()
    """The layers just before it whose results were not seen, so that the error may be theirs."""

    @property
    def departs(self) -> bool:
        return self.error is None or self.error > self.tolerance


class Trace(BaseModel):
    by_depth: tuple[InnerError, ...]
    cured_by_looking: bool
    """The fault was gone once the tensors were watched, which keeps their layers from fusing."""

    @property
    def departures(self) -> list[InnerError]:
        return [inner for inner in self.by_depth if inner.departs]


@dataclass(frozen=True)
class Repro:
    """Holds a small graph and an input on which a runtime gives a wrong result."""

    model: Path
    """The file that the runtime read."""
    operators: tuple[str, ...]
    """The operator of each node."""
    inputs: Tensors
    expected: Tensors
    actual: Tensors
    environment: Environment
    options: Options
    recipe: Recipe
    plugins: tuple[str, ...]
