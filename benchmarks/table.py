"""Print the results of run.py as a Markdown table: python benchmarks/table.py RESULTS"""

from __future__ import annotations

import json
import math
import statistics
import sys
from pathlib import Path

from inputs import FILES
from run import OLD_TENSORRT_ROWS, ROWS, cells_of


def shares(errors: list[float | None], budget: float) -> list[float]:
    return [math.inf if error is None else error / budget for error in errors]


def listed(values: list[float]) -> str:
    return ", ".join(f"{value:.2f}" if value <= 1 else f"**{value:.2f}**" for value in values)


def main(results: Path) -> None:
    print("| Model | Back end | Budget | autotune | Fastest stock within it | Speed-up ", end="")
    print("| Error / budget | Fresh, blind | Stock: fresh, blind | Builds |\n|" + "---|" * 10)
    gains, fresh = [], []
    for row, cell in [(r, c) for r in ROWS + OLD_TENSORRT_ROWS for c in cells_of(r)]:
        start = "| " + " | ".join(row.rsplit("-", 1))
        if not (path := results / f"{row}-{cell}.json").exists():
            print(f"{start} | {cell} | not run | | | | | | |")
            continue
        found = json.loads(path.read_text())
        if found["environment"]["gpu"] is None:
            sys.exit(f"{path} is simulated, and has no latencies")
        budget = found["budget"]
        within = [s for s in found["stock"] if s["error"] is not None and s["error"] <= budget]
        rival = min(within, key=lambda s: s["ms"], default=None)
        ours, gain, unseen = "not met", "", ""
        if found["met"]:
            ours = "{:.3f} ms ± {:.3f}".format(*found["ms"])
            fresh.append(shares(found["fresh_errors"], budget))
            unseen = listed(fresh[-1])
        if found["met"] and rival:
            gains.append(rival["ms"][0] / found["ms"][0])
            gain = f"{gains[-1]:.2f}x"
        fp32 = min(s["ms"][0] for s in found["stock"] if s["name"] == "fp32" and s["ms"])
        theirs, their_fresh = f"none (fp32: {fp32:.3f} ms)", ""
        if rival:
            theirs = "{}, {:.3f} ms ± {:.3f}".format(rival["name"], *rival["ms"])
            their_fresh = listed(shares(rival["fresh_errors"], budget))
        label = f"{cell}, {budget:.2g}" if cell.isalpha() else cell
        print(f"{start} | {label} | {ours} | {theirs} | {gain} ", end="")
        print(f"| {found['error'] / budget:.2f} | {unseen} | {their_fresh} | {found['trials']} |")
    if not gains:
        return
    print(
        f"\nGeometric mean speed-up over the {len(gains)} cells that a stock build meets: "
        f"{statistics.geometric_mean(gains):.2f}x; the lowest is {min(gains):.2f}x."
    )
    for file, each in zip(FILES[1:], zip(*fresh, strict=True), strict=True):
        print(
            f"On {file}, {sum(share <= 1 for share in each)} of {len(each)} engines are within "
            f"budget, and the worst is at {max(each):.2f} times it."
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
