"""Run the benchmark table, a cell at a time. Cells that have a result are skipped.

    python benchmarks/run.py MODELS RESULTS [ROW ...]

MODELS is what export.py and peers.py wrote. A row is MODEL-BACKEND, such as minilm-tensorrt.
The budgets of one row share a study, as they would for a user; `trials` counts new builds only.
"""

from __future__ import annotations

import argparse
import json
import logging
import math
from pathlib import Path
from typing import Any

import stock
from inputs import batches

import autotune
from autotune.backends.base import Settings
from autotune.budget import Budget
from autotune.graph.load import load_model
from autotune.policy import Options
from autotune.search import tasks
from autotune.search.prepare import prepare
from autotune.search.problem import Problem
from autotune.search.session import Session

ROWS = (
    "minilm-tensorrt",
    "dinov2-tensorrt",
    "whisper-tensorrt",
    "t5-tensorrt",
    "minilm-onnxruntime",
    "resnet18-onnxruntime",
)
CELLS = ("half", "quarter", "1e-3")


def budgets(builds: list[stock.Stock]) -> dict[str, float]:
    fp16, tf32 = (min(b.error for b in builds if b.name == name) for name in ("fp16", "fp32+tf32"))
    half = fp16 / 2 if math.isfinite(fp16) else tf32 * 4
    return dict(zip(CELLS, (half, half / 2, 1e-3), strict=True))


class Row:
    def __init__(self, name: str, arguments: argparse.Namespace) -> None:
        self.name, self.arguments = name, arguments
        model, backend = name.rsplit("-", 1)
        self.backend = arguments.backend or backend
        self.folder: Path = arguments.models / model
        self.model = self.folder / "model.onnx"
        self.work: Path = arguments.results / name
        self.layouts = ("nchw", "nhwc") if name == "resnet18-onnxruntime" else ("nchw",)

    def run(self) -> None:
        cells = [cell for cell in self.arguments.cells if not self._result(cell).exists()]
        if not cells:
            return
        self.work.mkdir(parents=True, exist_ok=True)
        seen, fresh = (batches(self.folder / name) for name in ("samples.npz", "fresh.npz"))
        self.seen, self.fresh = range(len(seen)), range(len(seen), len(seen) + len(fresh))
        settings = Settings(cache=(self.work / "kernels.cache").absolute())
        with Session(self.backend, settings) as session:
            model, budget = load_model(self.model), Budget.parse(1)
            problem = prepare(
                self.model, model, budget, data=seen + fresh, reference=None, profile={}
            )
            session.take(problem, self.arguments.jobs)
            options = Options(profile=problem.profile)
            builds = stock.build_all(session, self.folder, options, self.layouts, self.seen)
            for cell in cells:
                session.fresh_worker()
                found = self._cell(session, problem, builds, cell)
                self._result(cell).write_text(json.dumps(found, indent=1) + "\n")

    def _result(self, cell: str) -> Path:
        return self.arguments.results / f"{self.name}-{cell}.json"

    def _cell(
        self, session: Session, problem: Problem, builds: list[stock.Stock], cell: str
    ) -> dict[str, Any]:
        budget = budgets(builds)[cell]
        try:
            result = autotune.tune(
                self.model,
                budget,
                data=[problem.samples[i] for i in self.seen],
                reference=[problem.expected[i] for i in self.seen],
                backend=self.backend,
                jobs=self.arguments.jobs,
                trials=self.arguments.trials,
                storage=self.work / "study.journal",
            )
        except autotune.BudgetNotMet as miss:
            result = miss.result
        result.save(self.work / cell)
        summary = result.to_dict()
        rivals = [b for b in builds if b.built and (b.error <= budget or b.name.startswith("fp32"))]
        engines, ours = [rival.built for rival in rivals], None
        if result.met:
            file = (self.work / cell / summary["engine"]["file"]).absolute()
            engines.append(ours := tasks.Built(file, result.policy.options))
        timings = session.run(tasks.time_in_turn, engines)
        times = {id(e): t and [t.median, t.spread] for e, t in zip(engines, timings, strict=True)}
        unseen = {id(e): session.run(stock.worst_error, e, self.fresh)[0] for e in engines}
        return {
            "row": self.name,
            "cell": cell,
            "budget": budget,
            "environment": summary["environment"],
            "met": result.met,
            "trials": result.trials,
            "error": max(math.inf if e is None else e for e in result.errors.values()),
            "fresh_error": unseen.get(id(ours)),
            "ms": times.get(id(ours)),
            "precisions": summary["winner"]["precisions"],
            "stock": [
                {
                    "name": build.name,
                    "layout": build.built and build.built.options.layout,
                    "error": build.error if math.isfinite(build.error) else None,
                    "fresh_error": unseen.get(id(build.built)),
                    "ms": times.get(id(build.built)),
                    "note": build.note,
                }
                for build in builds
            ],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--cells", nargs="+", default=CELLS, choices=CELLS)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--backend", choices=["simulate"], help="try the script without a GPU")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(relativeCreated)7d %(message)s")
    for row in arguments.rows:
        Row(row, arguments).run()


if __name__ == "__main__":
    main()
