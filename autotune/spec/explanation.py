"""What `autotune explain` found, as plain data. This is the format of its --json."""

from __future__ import annotations

from enum import auto
from typing import Any, Literal

from pydantic import BaseModel

from autotune.spec.notices import Notice, Topic
from autotune.spec.summary import Data, Environment, Where
from autotune.spec.trace import Trace

Cause = Literal[
    "overflow", "underflow", "rounding", "TF32", "fusion", "tie", "clipping", "quantisation noise"
]
Slip = Literal["channel_order", "input_scale", "layout", "dtype", "binding_order", "stale_output"]
"""A usual mistake in the code that calls an engine."""
Stage = Literal["export", "runtime", "precision", "caller"]


class Clue(Topic):
    """A piece of the evidence for a diagnosis."""

    WITHIN_BUDGET = auto()
    WITHIN_NOISE = auto()
    NO_BUDGET = auto()
    MODEL_DIFFERS = auto()
    BEYOND_ANY_PRECISION = auto()
    ROUNDED_REFERENCE = auto()
    FP32_DIFFERS = auto()
    ENGINE_DIFFERS = auto()
    BEYOND_ROUNDING = auto()
    VARIES = auto()
    FLAG_REPEATS_IT = auto()
    LOOKING_INSIDE = auto()
    CANNOT_LOOK = auto()
    CURED_BY_LOOKING = auto()
    NO_DEPARTURE = auto()
    FIRST_DEPARTURE = auto()
    FIRST_INVALID = auto()
    OR_UNSEEN = auto()
    SQUARE_OVERFLOWS = auto()
    MORE_DEPARTURES = auto()
    MORE_STRETCHES = auto()
    REPRO_SAVED = auto()
    NO_REPRO = auto()
    ASSUMED = auto()
    UNLIKE_REBUILT = auto()
    NOISE_FLOOR = auto()
    NO_BUILD = auto()
    FIRST_LAYER = auto()
    CURED = auto()
    PICKS_FLIP = auto()
    PICKS_MAY_FLIP = auto()
    MAKES_SCORES = auto()
    OUTPUTS_DIFFER = auto()
    OUTPUTS_LIKE_ROUNDING = auto()
    ENGINE_IS_CLOSER = auto()
    REPRODUCED = auto()
    SEVERAL_SLIPS = auto()
    NO_SLIP = auto()
    REVERSED_CHANNELS = auto()
    TIMES_255 = auto()
    OVER_255 = auto()
    NOT_NORMALISED = auto()
    RAW_PIXELS = auto()
    NORMALISED_RAW_PIXELS = auto()
    NORMALISED_AGAIN = auto()
    MOVED_AXIS = auto()
    MISREAD = auto()
    SWAPPED = auto()
    EARLIER_SAMPLE = auto()
    ZEROS = auto()


class Remedy(Topic):
    """What to do about a diagnosis."""

    EXPORT_AGAIN = auto()
    REFERENCE_IN_FP32 = auto()
    AVOID_THE_FAULT = auto()
    CHECK_THE_ENGINE = auto()
    RAISE = auto()
    TURN_TF32_OFF = auto()
    RAISE_WITHOUT_TF32 = auto()
    SEARCH = auto()
    LOOSEN = auto()
    MEND_THE_CALL = auto()
    USE_GOLDEN_FILES = auto()
    GIVE_THE_ENGINE = auto()


class Diagnosis(BaseModel):
    stage: Stage | None = None
    """Where the error arises; null if nothing is at fault."""
    cause: Cause | Slip | Literal["kernel", "unstable", "unknown"] | None = None
    evidence: tuple[str, ...] = ()
    advice: str | None = None
    layers: tuple[str, ...] = ()
    """The layers whose raising to fp32 was seen to remove most of the error."""
    max_err: dict[str, float | str] = {}
    """The limits for a search to meet: the user's, or else the errors that the advice leaves."""
    next_command: str | None = None
    trace: Trace | None = None
    """What the inner tensors showed, where the runtime is at fault."""
    repro: str | None = None
    """The folder to which a small case of that fault was saved."""

    def after(self, *clues: Notice) -> Diagnosis:
        """Return a copy whose evidence starts with `clues`."""
        return self.model_copy(update={"evidence": (*map(str, clues), *self.evidence)})


class Step(BaseModel):
    """One link in the chain of comparisons."""

    stage: Stage
    errors: dict[str, float | None]
    """By output, the largest absolute difference between this stage and the one before."""


class Finding(BaseModel):
    layer: str
    operator: str
    module: str | None = None
    """The PyTorch module that holds it, where the exporter recorded that."""
    precision: str | None
    """What the policy gives it; null for a layer that only moves or picks values."""
    cause: Cause
    detail: str
    share: float | None = None
    """Of the simulated error; null for a cause that is no matter of degree."""
    raise_with: tuple[str, ...] = ()
    """The narrow layers that read its result, and would round it again."""
    kernel: str | None = None
    kernel_types: tuple[str, ...] = ()
    """The types that its kernel reads on the GPU."""


class Explanation(BaseModel):
    diagnosis: Diagnosis
    steps: tuple[Step, ...]
    model: str
    measured: bool
    environment: Environment
    data: Data
    errors: dict[str, float | None]
    """The largest absolute error of the engine or the policy's build, by output."""
    where: Where | None = None
    """Where the outputs of the stage at fault are furthest from the reference."""
    exact: tuple[str, ...] = ()
    """The integer and boolean outputs, whose error is the number of values that differ."""
    noise_floor: dict[str, float]
    layers: tuple[Finding, ...]
    """The worst first."""
    warnings: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return what `autotune explain --json` prints."""
        return self.model_dump(mode="json")
