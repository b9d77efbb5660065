"""Make the tables of the manual and the README from the committed results."""

from __future__ import annotations

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.manifest import RUNTIMES, Manifest, Row, RuntimeName
from benchmarks.results import EARLY_BUILDS, Engine, RowResult

ROOT = Path(__file__).parents[1]
PAGES = ("README.md", "docs/benchmarks.md")
BLOCK = re.compile(r"(<!-- python -m benchmarks tables: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
NEAR = 1.05
"""An early build counts as near the winner within this factor of its latency."""


class Tables:
    """Each method that BLOCKS names returns the Markdown for one marked block of a page."""

    def __init__(self, manifest: Manifest, folder: Path) -> None:
        self.titles, self.rows = manifest.titles, manifest.rows
        paths = {row: folder / f"{row.name}.json" for row in manifest.rows}
        self.results = {row: RowResult.load(path) for row, path in paths.items() if path.exists()}
        for row, result in self.results.items():
            check_publishable(row, result)
        self.main_results = {r: result for r, result in self.results.items() if r.table == "main"}

    def filled(self, page: str) -> str:
        return BLOCK.sub(lambda block: f"{block[1]}{BLOCKS[block[2]](self)}\n{block[3]}", page)

    def main(self) -> str:
        lines = []
        for name, runtime in RUNTIMES.items():
            lines.append([f"**{runtime.title}**"])
            for row in self.rows:
                if row.table == "main" and row.runtime == name:
                    cells = _figures(self.results[row]) if row in self.results else ["not measured"]
                    lines.append([self.titles[row.model], _budget(row), *cells])
        headings = ["Model", "Budget", "autotune, ms", "Times fp16's"]
        headings += ["Fastest stock build within it, ms", "Speed-up", "Blind items over", "Bound"]
        table = _table([*headings, "Builds"], lines)
        return "\n\n".join([table, self._totals(), self._conditions(self.main_results)])

    def headline(self) -> str:
        lines = [
            [
                self.titles[row.model],
                RUNTIMES[row.runtime].title,
                "Half of fp16's error" if row.label == "half" else _budget(row),
                f"{result.winner.ms:.2f} ms" if result.winner else "not met",
                _number(result.times_fp16, ".2f"),
                f"{result.rival}, {result.rival_ms:.2f} ms" if result.rival else "none",
            ]
            for row, result in self.main_results.items()
            if row.headline
        ]
        headings = ["Model", "Runtime", "Budget", "autotune", "Times plain fp16's latency"]
        headings += ["Fastest stock build within the budget"]
        gpus = _listed(sorted({result.gpu for result in self.main_results.values()}))
        return (
            f"{_table(headings, lines)}\n\nThe figures are from one {gpus}. Over [the whole "
            f"benchmark](docs/benchmarks.md),\n{self._blind_total()}."
        )

    def int8(self) -> str:
        results = {row: result for row, result in self.results.items() if row.table == "int8"}
        lines, shown = [], set()
        for row, result in results.items():
            engines = [] if row.model in shown else [(e.name, e) for e in result.stock if e.ms]
            shown.add(row.model)
            for name, engine in [*engines, (f"autotune, budget {row.budget:g}", result.winner)]:
                cells = ["not met"]
                if engine:
                    cells = [_ms(engine), f"{engine.tuning_error:.3g}", f"{engine.blind_top1:.0%}"]
                lines.append([self.titles[row.model], name, *cells])
        table = _table(["Model", "Engine", "ms", "rmse", "Top-1 agreement"], lines)
        return f"{table}\n\n{self._conditions(results)}"

    def polygraphy(self) -> str:
        lines = []
        for row, result in self.results.items():
            if (theirs := result.polygraphy) is None:
                continue
            title = f"{self.titles[row.model]}, {_budget(row)}"
            if result.parallel != 1:
                title += ", beside other jobs"
            tool = "Polygraphy" if theirs.finished else "Polygraphy, stopped early"
            runs = [("autotune", result.winner, result.builds, result.seconds)]
            runs.append((tool, theirs.engine, theirs.builds, theirs.seconds))
            runs += [(e.name, e, 1, e.build_seconds) for e in result.stock if e.ms]
            for name, engine, builds, seconds in runs:
                cells = [_ms(engine), f"{engine.tuning_error:.2g}"] if engine else ["not met", ""]
                lines.append([title, name, *cells, builds, f"{seconds / 60:.1f}"])
        if not lines:
            return "This comparison has not been measured."
        return _table(["Model", "Tool", "ms", "Error", "Builds", "Minutes"], lines)

    def _blind_total(self) -> str:
        winners = [result.winner for result in self.main_results.values() if result.winner]
        over, items = sum(w.blind_over for w in winners), sum(w.blind_items for w in winners)
        return f"{over:,} of {items:,} results on inputs that no search saw exceeded their budget"

    def _totals(self) -> str:
        results, sentences = self.main_results.values(), [f"In all, {self._blind_total()}."]
        if gains := [result.speed_up for result in results if result.speed_up]:
            sentences.append(
                f"Over the {len(gains)} rows that a stock build also meets, the geometric mean of "
                f"the speed-up is {statistics.geometric_mean(gains):.2f}."
            )
        if timed := [result for result in results if result.search_winner_ms]:
            near = sum((r.early_best_ms or math.inf) <= NEAR * r.search_winner_ms for r in timed)
            sentences.append(
                f"In {near} of {len(timed)} searches, one of the first {EARLY_BUILDS} builds met "
                f"the budget on the search's samples, and was at most {NEAR - 1:.0%} slower than "
                "the winner."
            )
        return "\n".join(sentences)

    def _conditions(self, results: dict[Row, RowResult]) -> str:
        """Return a list that says how the rows were measured, naming the rows where they differ."""
        rows_by_sentence = defaultdict(list)
        for row, result in results.items():
            for sentence in _circumstances(result):
                rows_by_sentence[sentence].append(row)
        items = []
        for sentence, rows in rows_by_sentence.items():
            runtimes = dict.fromkeys(row.runtime for row in rows)
            subject = _listed(self._named(rows, results, runtime) for runtime in runtimes)
            items.append(f"- For {subject}, {sentence}")
        return "\n".join(items)

    def _named(self, rows: list[Row], every: Iterable[Row], runtime: RuntimeName) -> str:
        """Name those of `rows` that are on one runtime, or the rest if those are fewer."""
        these = [row for row in rows if row.runtime == runtime]
        others = [row for row in every if row.runtime == runtime and row not in rows]
        title = RUNTIMES[runtime].title
        if not others:
            return f"the rows on {title}"
        fewer = min(these, others, key=len)
        names = _listed(f"{self.titles[row.model]} ({row.label})" for row in fewer)
        return f"{names} on {title}" if fewer is these else f"the rows on {title} except {names}"


BLOCKS: dict[str, Callable[[Tables], str]] = {
    "main": Tables.main,
    "headline": Tables.headline,
    "int8": Tables.int8,
    "polygraphy": Tables.polygraphy,
}


def check_publishable(row: Row, result: RowResult) -> None:
    if result.gpu is None:
        raise SystemExit(f"The result of {row.name} is simulated, and has no latencies.")
    if result.budget != row.budget:
        raise SystemExit(f"The result of {row.name} is for another budget than {row.budget}.")


def one_line(result: RowResult) -> str:
    """Return a row's main figures, for the terminal."""
    if result.gpu is None:
        return f"The budget is {'met' if result.met else 'not met'} in simulation."
    labels = "ms", "times fp16's", "stock", "speed-up", "blind items over", "bound", "builds"
    cells = zip(labels, _figures(result), strict=True)
    return "; ".join(f"{label}: {cell}" for label, cell in cells if cell)


def _figures(result: RowResult) -> list[str]:
    winner = result.winner
    return [
        _ms(winner) if winner else "not met",
        _number(result.times_fp16, ".2f"),
        f"{result.rival}, {result.rival_ms:.3f}" if result.rival else "none",
        _number(result.speed_up, ".2f"),
        f"{winner.blind_over} of {winner.blind_items}" if winner else "",
        _number(result.bound, ".0%"),
        _number(result.builds, "d"),
    ]


def _circumstances(result: RowResult) -> Iterable[str]:
    version = f" and autotune {result.autotune}" if result.autotune else ""
    yield f"the figures are from one {result.gpu}, with {result.runtime}{version}."
    if result.flags:
        yield f"the search had the flags `{' '.join(result.flags)}`."
    if result.resumed:
        yield "the search continued an earlier study."
    if result.stop == "time_limit":
        yield "the search ended at its time limit."
    yield from result.notes


def _budget(row: Row) -> str:
    text = f"{row.label}, {row.budget:.3g}" if row.label.isalpha() else row.label
    return text if row.metric == "abs" else f"{text} ({row.metric})"


def _ms(engine: Engine) -> str:
    spread = "" if engine.spread_ms is None else f" ± {engine.spread_ms:.3f}"
    return f"{engine.ms:.3f}{spread}"


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _listed(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def _table(headings: list[str], lines: list[list]) -> str:
    rows = [headings, ["---"] * len(headings), *lines]
    padded = ([*row, *[""] * (len(headings) - len(row))] for row in rows)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in padded)
