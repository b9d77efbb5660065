"""How the time outside builds grows with the model, in simulation: python benchmarks/scaling.py"""

from __future__ import annotations

import tempfile
import time
from pathlib import Path

import searches
from stacks import NODES_PER_BLOCK, write_stack

BUILDS = 6


def main() -> None:
    print("| Nodes | Builds | Loading and probes, s | Between builds, s |\n|---|---|---|---|")
    for nodes in (1000, 3000, 10000):
        with tempfile.TemporaryDirectory() as folder:
            files = write_stack(Path(folder), nodes // NODES_PER_BLOCK, width=32, batch=16)
            started = time.monotonic()
            with searches.opened(*files, 3e-3, BUILDS, jobs=1) as tuner:
                probed = time.monotonic()
                tuner.search()
                building = sum(record.seconds for record in tuner.trials.records)
                between = time.monotonic() - probed - building
                builds = tuner.trials.count
        print(f"| {nodes} | {builds} | {probed - started:.1f} | {between:.1f} |", flush=True)


if __name__ == "__main__":
    main()
