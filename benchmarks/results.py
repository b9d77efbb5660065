"""The result of one row, as it is stored. A field that was not measured is null."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel, ConfigDict

COMMITTED = Path(__file__).with_name("results")
EARLY_BUILDS = 8


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, ser_json_inf_nan="strings")

    def save(self, path: Path) -> None:
        """Write the file whole or not at all, since a job that has its file is not run again."""
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")
        partial.replace(path)


class Engine(Record):
    """These are the figures of one engine. A row's engines are timed in turn."""

    name: str
    ms: float | None = None
    spread_ms: float | None = None
    """The interquartile range."""
    tuning_error: float | None = None
    """The worst item's. It is infinite if an output has a NaN."""
    blind_error: float | None = None
    blind_items: int | None = None
    blind_over: int | None = None
    """How many of the blind items exceed the row's budget."""
    blind_top1: float | None = None
    """The share of blind items whose largest score is the reference's, for a row of scores."""
    build_seconds: float | None = None
    """The time of a stock build, with no cache."""
    failure: str | None = None
    """Why it has no figures."""


class Polygraphy(Record):
    """This is how far `polygraphy debug precision` came."""

    builds: int = 0
    seconds: float = 0.0
    """The time until its last engine had been checked."""
    finished: bool = False
    engine: Engine | None = None
    """The last one that met the budget."""


class RowResult(Record):
    budget: float
    met: bool
    winner: Engine | None = None
    closest_error: float | None = None
    """The error of the most accurate candidate, if the budget was not met."""
    stock: tuple[Engine, ...] = ()
    rival: str | None = None
    """The fastest stock build that meets the budget on the tuning data, if any does."""
    speed_up: float | None = None
    """The rival's latency over the winner's."""
    times_fp16: float | None = None
    """The winner's latency over stock fp16's."""
    bound: float | None = None
    """The share of other inputs over the budget that autotune said it could not rule out."""
    builds: int | None = None
    early_best_ms: float | None = None
    """The best latency within the budget among the first EARLY_BUILDS, as the search timed it."""
    search_winner_ms: float | None = None
    """The winner's latency as the search timed it."""
    seconds: float | None = None
    """The time of the whole `autotune tune` command."""
    stop: str | None = None
    resumed: bool = False
    """Whether the search continued an earlier study."""
    flags: tuple[str, ...] = ()
    parallel: int | None = None
    """The most jobs that shared the machine with the search, counting the search."""
    polygraphy: Polygraphy | None = None
    gpu: str | None = None
    """Null in simulation."""
    runtime: str
    autotune: str | None = None
    """The package's version."""
    notes: tuple[str, ...] = ()
    """Sentences that the manual prints below the table."""

    @classmethod
    def load(cls, path: Path) -> RowResult:
        return cls.model_validate_json(path.read_bytes())

    @property
    def rival_ms(self) -> float | None:
        return next((engine.ms for engine in self.stock if engine.name == self.rival), None)
