"""How much data is taken, checked before the memory for it is."""

from __future__ import annotations

from dataclasses import dataclass

from autotune.errors import InputError

MAX_SAMPLES = 10_000
MAX_INPUT_BYTES = 1 << 30
MAX_OUTPUT_BYTES = 8 << 30


@dataclass
class Allowance:
    """A running total of bytes that may not pass `limit`."""

    limit: int
    used: int = 0

    def spend(self, size: int, where: str) -> None:
        self.used += size
        if self.used > self.limit:
            raise InputError(
                f"{where} brings the data to {self.used / 2**30:,.2f} GiB, over the limit of "
                f"{self.limit / 2**30:g} GiB; use fewer or smaller samples"
            )


def check_count(count: int, where: str) -> None:
    if count > MAX_SAMPLES:
        raise InputError(
            f"{where} takes the data past the limit of {MAX_SAMPLES:,} samples; use fewer"
        )
