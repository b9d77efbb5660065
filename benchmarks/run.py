"""Run the benchmark table. It resumes: cells that have a result are skipped.

    python benchmarks/run.py MODELS RESULTS [ROW ...]

MODELS is what export.py and peers.py wrote. A row is MODEL-BACKEND, such as minilm-tensorrt.
The budgets of one row share a study, as they would for a user; `trials` counts new builds only.
Once all rows are tuned, each row's winners and stock builds are timed in turn, alone on the GPU.
"""

from __future__ import annotations

import argparse
import itertools
import json
import logging
import math
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import stock
from inputs import EXPECTED, FILES, batches
from pydantic import TypeAdapter

import autotune
from autotune.api.loading import read_results
from autotune.backends.base import Built, Settings
from autotune.budget import Budget
from autotune.graph.load import load_model
from autotune.measure import tasks
from autotune.measure.prepare import prepare
from autotune.measure.problem import Problem
from autotune.measure.session import Session
from autotune.policy import Options
from autotune.tensors import Tensors

ROWS = (
    "dinov2-tensorrt",
    "minilm-tensorrt",
    "whisper-tensorrt",
    "t5-tensorrt",
    "distilbert-tensorrt",
    "minilm-onnxruntime",
    "resnet18-onnxruntime",
)
OLD_TENSORRT_ROWS = ("resnet50-tensorrt8", "minilm-tensorrt8")
"""They need a Python that has TensorRT 8, and run only when they are named."""
CELLS = ("0.12", "half", "quarter", "1e-3")
HALVES = {
    "dinov2-tensorrt": 2.84,
    "minilm-tensorrt": 0.0359,
    "whisper-tensorrt": 2.2,
    "t5-tensorrt": 0.42,
    "distilbert-tensorrt": 0.00307,
    "minilm-tensorrt8": 0.0573,
    "minilm-onnxruntime": 0.0194,
    "resnet18-onnxruntime": 0.0214,
}
"""Half of fp16's error, fixed so that tables compare. T5 overflows, and has four times TF32's."""
STOCK_LIST = TypeAdapter(list[stock.Stock])


def budget_of(row: str, cell: str) -> float:
    shares = {"half": 1, "quarter": 0.5}
    return HALVES[row] * shares[cell] if cell in shares else float(cell)


def cells_of(row: str) -> tuple[str, ...]:
    special = {
        "resnet50-tensorrt8": ("0.12", "1e-3"),
        "minilm-tensorrt8": ("half", "1e-3"),
        "distilbert-tensorrt": ("half",),
    }
    return special.get(row, CELLS[1:])


class Row:
    def __init__(self, name: str, arguments: argparse.Namespace) -> None:
        self.name, self.arguments = name, arguments
        model, backend = name.rsplit("-", 1)
        self.backend = arguments.backend or backend.removesuffix("8")
        self.metric = "rmse" if model == "distilbert" else "abs"
        self.folder: Path = arguments.models / model
        self.model = self.folder / "model.onnx"
        self.work: Path = arguments.results.absolute() / name
        self.layouts = ("nchw", "nhwc") if name == "resnet18-onnxruntime" else ("nchw",)

    def build_stock(self) -> None:
        if (self.work / "stock.json").exists():
            return
        with self._whole_session(self.arguments.jobs) as (session, problem, sets):
            options = Options(profile=problem.profile)
            builds = stock.build_all(session, self.folder, options, self.layouts, sets)
            kept = [stock.moved(b, self.work / f"stock-{i}") for i, b in enumerate(builds)]
        _write(self.work / "stock.json", STOCK_LIST.dump_python(kept, mode="json"))

    def tune(self) -> None:
        """Tune each cell, and try its winner on fresh samples."""
        cells = [cell for cell in cells_of(self.name) if cell in self.arguments.cells]
        cells = [cell for cell in cells if not self._tuned(cell).exists()]
        if not cells:
            return
        with self._whole_session(1) as (session, problem, sets):
            for cell in cells:
                found = self._tune_cell(problem, sets[0], cell)
                if found["met"]:
                    found["items"] = session.run(stock.item_errors, self._ours(cell), sets)
                _write(self._tuned(cell), found)

    def time(self) -> None:
        cells = {
            c: json.loads(self._tuned(c).read_text()) for c in CELLS if self._tuned(c).exists()
        }
        if all(self._result(cell).exists() for cell in cells):
            return
        builds, loosest = self._stock(), max(found["budget"] for found in cells.values())
        engines = {cell: self._ours(cell) for cell, found in cells.items() if found["met"]}
        for index, build in enumerate(builds):
            if build.built and (build.error <= loosest or build.name in ("fp32", "fp16")):
                engines[str(index)] = build.built
        with self._session(batches(self.folder / "samples.npz")[:1], 1) as (session, _):
            timings = session.run(tasks.time_in_turn, list(engines.values()))
        ms = {key: t and [t.median, t.spread] for key, t in zip(engines, timings, strict=True)}
        rivals = [{**build.figures(), "ms": ms.get(str(i))} for i, build in enumerate(builds)]
        for cell, found in cells.items():
            _write(self._result(cell), {**found, "ms": ms.get(cell), "stock": rivals})

    def _tune_cell(self, problem: Problem, seen: range, cell: str) -> dict[str, Any]:
        budget = budget_of(self.name, cell)
        logging.info("Cell %s, budget %.3g", cell, budget)
        try:
            result = autotune.tune(
                self.model,
                budget,
                metric=self.metric,
                data=[problem.samples[i] for i in seen],
                reference=[problem.expected[i] for i in seen],
                backend=self.backend,
                jobs=self.arguments.jobs,
                trials=self.arguments.trials,
                timeout=self.arguments.timeout,
                storage=self.work / "study.journal",
            )
        except autotune.BudgetNotMet as miss:
            result = miss.result
        result.save(self.work / cell)
        summary = result.to_dict()
        return {
            "row": self.name,
            "cell": cell,
            "budget": budget,
            "environment": summary["environment"],
            "met": result.met,
            "trials": result.trials,
            **{key: summary[key] for key in ("stop", "seconds", "unseen")},
            "error": max(math.inf if e is None else e for e in result.errors.values()),
            "precisions": summary["winner"]["precisions"],
        }

    @contextmanager
    def _whole_session(self, jobs: int | None) -> Iterator[tuple[Session, Problem, list[range]]]:
        """Over the samples of all the files, with each file's indices."""
        self._log_to_stderr()
        self.work.mkdir(parents=True, exist_ok=True)
        data = [batches(self.folder / name) for name in FILES]
        bounds = itertools.pairwise(itertools.accumulate(map(len, data), initial=0))
        with self._session(list(itertools.chain(*data)), jobs) as (session, problem):
            yield session, problem, list(itertools.starmap(range, bounds))

    @contextmanager
    def _session(self, data: list[Tensors], jobs: int | None) -> Iterator[tuple[Session, Problem]]:
        with Session(self.backend, Settings(cache=self.work / "kernels.cache")) as session:
            model, budget = load_model(self.model), Budget.parse(1, self.metric)
            expected = batches(self.folder / EXPECTED)[: len(data)]
            problem = prepare(self.model, model, budget, data=data, reference=expected, profile={})
            session.take(problem, jobs)
            yield session, problem

    def _stock(self) -> list[stock.Stock]:
        return STOCK_LIST.validate_python(json.loads((self.work / "stock.json").read_text()))

    def _ours(self, cell: str) -> Built:
        summary, engine = read_results(self.work / cell)
        return Built(self.work / cell / engine.file, summary.options)

    def _tuned(self, cell: str) -> Path:
        return self.work / f"{cell}.json"

    def _result(self, cell: str) -> Path:
        return self.work.with_name(f"{self.name}-{cell}.json")

    def _log_to_stderr(self) -> None:
        form = f"%(relativeCreated)7d {self.name}: %(message)s"
        logging.basicConfig(level=logging.INFO, format=form, force=True)


def _write(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--cells", nargs="*", default=CELLS, choices=CELLS)
    parser.add_argument("--parallel", type=int, default=1, help="searches and stock sets at once")
    parser.add_argument("--jobs", type=int, help="builds at once in each row")
    parser.add_argument("--trials", type=int)
    parser.add_argument("--timeout", type=float, help="seconds for each cell")
    parser.add_argument("--backend", choices=["simulate"], help="try the script without a GPU")
    arguments = parser.parse_args()
    rows = [Row(name, arguments) for name in arguments.rows]
    with ProcessPoolExecutor(arguments.parallel) as pool:
        work = [
            (r.name, pool.submit(step, r)) for step in (Row.build_stock, Row.tune) for r in rows
        ]
    failures = {name: job.exception() for name, job in work if job.exception()}
    for row in rows:  # one that loads its engines would disturb another's timing
        if row.name not in failures:
            row.time()
    sys.exit("\n".join(f"{name}: {error!r}" for name, error in failures.items()) or None)


if __name__ == "__main__":
    main()
