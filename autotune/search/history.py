"""Everything that a search has observed, in order. All that it concludes follows from this."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, Literal

from pydantic import model_validator

from autotune.evaluate.engines.measurement import Measurement
from autotune.evaluate.holdout.seen_samples import merged
from autotune.execute.timing import Timing
from autotune.spec.first_release import origin_of
from autotune.spec.policy import Exposure, Policy


class Origin(str, Enum):
    """Why a policy was built. The value is also the label of a trial that has no other."""

    SEED = "seed"
    SAVED_POLICY = "saved policy"
    DOMINANT_RAISED = "dominant layers raised"
    RETEST = "retest in a few layers"
    SAMPLED = "mix"
    MOST_ACCURATE = "most accurate"
    LEANER_FORM = "one rewrite fewer"
    BARRIERS = "barriers"
    RAISED_REGION = "raised region"
    BISECTION = "bisection"


@dataclass(frozen=True)
class Proposal:
    policy: Policy
    origin: Origin
    label: str = ""
    parent: str | None = None
    """The key of the miscompiled trial that this tries to repair."""


class Trial(Measurement):
    """One build, measured on the search's samples. Studies store it as JSON."""

    version: Literal[1] = 1
    number: int = 0
    origin: Origin
    label: str
    """It is only displayed."""
    parent: str | None = None
    cost: float | None = None
    """Latency over that of the baseline on the same machine; in simulation, modelled."""
    seconds: float = 0.0
    limits: str = ""
    """The limits on time and memory in force, since under others a failure may not recur."""
    reused: bool = False
    """Whether it was measured for another budget."""
    graph: str | None = None
    """A hash of the graph that was built. The first releases stored none."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, data: Any) -> Any:
        """Give an origin to a trial of the first release, which stored only the label."""
        return data if "origin" in data else {**data, "origin": origin_of(data["label"])}


@dataclass(frozen=True)
class Rejected:
    """The measurement with which a finalist failed confirmation."""

    trial: Trial
    overflows: bool = False
    """Whether the search learnt the ranges of held-out samples from it, and not its error."""


@dataclass(frozen=True)
class TimedInTurn:
    """The timings of one round by the policy's key, with None for one that was not timed."""

    timings: Mapping[str, Timing | None]


class Relaxed:
    """From here on, a stock policy's accuracy is enough if nothing safer is faster."""


class Trimming:
    """From here until a finalist is rejected, only leaner forms of the best policy are built."""


Entry = Trial | Rejected | Exposure | TimedInTurn | Relaxed | Trimming


@dataclass(frozen=True)
class History:
    entries: tuple[Entry, ...] = ()

    def plus(self, *entries: Entry) -> History:
        return History((*self.entries, *entries))

    @cached_property
    def trials(self) -> dict[str, Trial]:
        """Return the trials by key, in order. Of two for one policy, a success is kept."""
        unique: dict[str, Trial] = {}
        trials = (entry for entry in self.entries if isinstance(entry, Trial))
        for trial in sorted(trials, key=lambda trial: trial.failure is not None):
            unique.setdefault(trial.key, trial)
        return dict(sorted(unique.items(), key=lambda item: item[1].number))

    @property
    def builds(self) -> int:
        return sum(not trial.reused for trial in self.trials.values())

    @cached_property
    def rejected(self) -> dict[str, Trial]:
        return {e.trial.key: e.trial for e in self.entries if isinstance(e, Rejected)}

    @cached_property
    def misses(self) -> dict[str, Trial]:
        """Return, by key, the rejections that no overflow explains."""
        rejections = (entry for entry in self.entries if isinstance(entry, Rejected))
        return {entry.trial.key: entry.trial for entry in rejections if not entry.overflows}

    @cached_property
    def exposures(self) -> list[Exposure]:
        return [entry for entry in self.entries if isinstance(entry, Exposure)]

    @cached_property
    def exposure(self) -> Exposure:
        """Return what this run and the earlier ones have learnt outside the trials."""
        return merged(self.exposures)

    @cached_property
    def timings(self) -> dict[str, Timing | None]:
        rounds = (e.timings for e in self.entries if isinstance(e, TimedInTurn))
        return {key: timing for timings in rounds for key, timing in timings.items()}

    @property
    def relaxed(self) -> bool:
        return any(isinstance(entry, Relaxed) for entry in self.entries)

    @property
    def trimming(self) -> bool:
        turns = [entry for entry in self.entries if isinstance(entry, Trimming | Rejected)]
        return bool(turns) and isinstance(turns[-1], Trimming)
