"""Print the results of run.py as a Markdown table: python benchmarks/table.py RESULTS"""

from __future__ import annotations

import json
import statistics
import sys
from pathlib import Path
from typing import Any

from run import OLD_TENSORRT_ROWS, ROWS, cells_of

COLUMNS = (
    *("Model", "Back end", "Budget", "autotune, ms", "Times fp16's"),
    *("Fastest stock within it, ms", "Speed-up", "Tuning", "Unseen items over", "Bound", "Builds"),
)


def rival(cell: dict[str, Any]) -> dict[str, Any] | None:
    within = [s for s in cell["stock"] if s["error"] is not None and s["error"] <= cell["budget"]]
    return min(within, key=lambda s: s["ms"], default=None)


def stock_ms(cell: dict[str, Any], name: str) -> float:
    return min(s["ms"][0] for s in cell["stock"] if s["name"] == name and s["ms"])


def exceeding(cell: dict[str, Any]) -> list[bool]:
    """For each row of the sets that no search sees."""
    return [not error <= cell["budget"] for errors in cell["items"][1:] for error in errors]


def columns(cell: dict[str, Any]) -> list[object]:
    budget, stock = cell["budget"], rival(cell)
    label = f"{cell['cell']}, {budget:.2g}" if cell["cell"].isalpha() else cell["cell"]
    theirs, used = f"none (fp32: {stock_ms(cell, 'fp32'):.3f})", f"{cell['error'] / budget:.2f}"
    if stock:
        theirs = "{}, {:.3f} ± {:.3f}".format(stock["name"], *stock["ms"])
    if not cell["met"]:
        return [label, "**not met**", "", theirs, "", used, "", "", cell["trials"]]
    over, ms = exceeding(cell), cell["ms"][0]
    return [
        label,
        "{:.3f} ± {:.3f}".format(*cell["ms"]),
        f"{ms / stock_ms(cell, 'fp16'):.2f}",
        theirs,
        f"{stock['ms'][0] / ms:.2f}" if stock else "",
        used,
        f"{sum(over)} of {len(over)}",
        f"{cell['unseen']['bound']:.0%}",
        cell["trials"],
    ]


def main(results: Path) -> None:
    names = (f"{row}-{cell}.json" for row in ROWS + OLD_TENSORRT_ROWS for cell in cells_of(row))
    cells = [json.loads(path.read_text()) for name in names if (path := results / name).exists()]
    if any(cell["environment"]["gpu"] is None for cell in cells):
        sys.exit(f"{results} is simulated, and has no latencies")
    print("| " + " | ".join(COLUMNS) + " |\n|" + "---|" * len(COLUMNS))
    for cell in cells:
        print("| " + " | ".join(map(str, [*cell["row"].rsplit("-", 1), *columns(cell)])) + " |")
    met = [cell for cell in cells if cell["met"]]
    if gains := [stock["ms"][0] / cell["ms"][0] for cell in met if (stock := rival(cell))]:
        print(
            f"\nGeometric mean speed-up over the {len(gains)} cells that a stock build meets: "
            f"{statistics.geometric_mean(gains):.2f}x; the lowest is {min(gains):.2f}x."
        )
    over = [row for cell in met for row in exceeding(cell)]
    print(f"{sum(over)} of {len(over)} unseen items are over budget.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
