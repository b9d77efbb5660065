"""One finished trial, as a study stores it. It holds no budget, so another budget can reuse it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

from pydantic import BaseModel

from autotune.budget import Check
from autotune.compare import share
from autotune.measure.examine import Findings
from autotune.measure.tasks import Timing
from autotune.policy import Policy, policy_key

_BARRIER_GAIN = 0.05


class Record(BaseModel):
    version: Literal[1] = 1
    number: int = 0
    label: str
    policy: Policy
    failure: str | None = None
    """Why it could not be built or run."""
    limits: str = ""
    """The limits on time and memory in force, since under others a failure may not recur."""
    unstable: str | None = None
    fault: str | None = None
    """A NaN, a wrong shape or wrong indices, in words."""
    errors: dict[str, float | None] = {}
    rms: dict[str, float | None] = {}
    ties: int = 0
    tie_gap: float = 0.0
    latency_ms: float | None = None
    spread_ms: float | None = None
    cost: float | None = None
    """Latency over that of the baseline on the same machine; in simulation, modelled."""
    kernels: list[tuple[list[str], float]] = []
    seconds: float = 0.0
    reused: bool = False

    @cached_property
    def key(self) -> str:
        return policy_key(self.policy)

    @property
    def sound(self) -> bool:
        return self.failure is None and self.unstable is None

    @property
    def handicap(self) -> float:
        """A factor on its time: callers must bind each barrier, so each must earn its place."""
        return math.exp(min(_BARRIER_GAIN * len(self.policy.barriers), 100))

    def shares(self, checks: Sequence[Check]) -> list[float]:
        errors = (self.errors.get(check.label) for check in checks)
        return [
            math.inf if error is None else share(error, check.limit)
            for error, check in zip(errors, checks, strict=True)
        ]

    def rms_errors(self, checks: Sequence[Check]) -> list[float]:
        values = (self.rms.get(check.label) for check in checks)
        return [math.inf if value is None else value for value in values]

    def used(self, checks: Sequence[Check]) -> float:
        """The share of the budget that the worst check takes. One or less passes."""
        return max(self.shares(checks)) if self.sound else math.inf

    def with_findings(self, findings: Findings) -> Record:
        readings = findings.readings
        update = {
            "unstable": findings.unstable,
            "fault": next((r.fault for r in readings.values() if r.fault), None),
            "errors": {label: finite(reading.error) for label, reading in readings.items()},
            "rms": {label: finite(reading.rms) for label, reading in readings.items()},
            "ties": findings.ties,
            "tie_gap": finite(findings.tie_gap) or 0.0,
        }
        return self.model_copy(update=update)

    def with_timing(self, timing: Timing | None) -> Record:
        if timing is None:
            return self
        return self.model_copy(update={"latency_ms": timing.median, "spread_ms": timing.spread})


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
