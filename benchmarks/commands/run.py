"""Measure rows of the benchmark on this machine's GPU.

MODELS is what `export` and `peers` wrote. A ROW is a name such as minilm-rtx-half, or a pattern
such as '*-rtx-*'; the default is the main table. Run it from the repository's root.

Each row's result is written to RESULTS/ROW.json as soon as it is known, and its policy to
RESULTS/policies. A row that has a result is skipped. Searches and builds are kept in RESULTS/work,
so the same command carries on after a failure or a time limit. Delete a row's folder there, and its
result, to have it tuned again.
"""

from __future__ import annotations

import argparse
import math
import os
import shlex
import shutil
import signal
import sys
import time
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from benchmarks import inputs, jobs, tables
from benchmarks.jobs import Job, Outcome
from benchmarks.manifest import MANIFEST, RUNTIMES, Manifest
from benchmarks.results import RowResult
from benchmarks.stock import STOCK, TF32
from benchmarks.workspace import Workspace

ARCHIVED = {".json", ".journal", ".log", ".md"}
LOG_LINES = 4
"""How much of a failed job's log is shown."""


def row_jobs(space: Workspace, args: argparse.Namespace) -> Iterator[Job]:
    """Yield the jobs that a row still needs. Rows share a job by giving it the same name."""
    row, python = space.row, dict(args.python).get(space.row.runtime, sys.executable)

    def job(name: str, log: Path, step: str, *more: str, limit: float = 0, **order: tuple) -> Job:
        command = python, "-m", "benchmarks", "step", step, space.model_dump_json(), *more
        return Job(name, command, log.with_suffix(".log"), limit=limit or args.job_limit, **order)

    runtime, reference, search = row.runtime, f"{row.model} reference", f"{row.name} search"
    builds = {recipe: f"{row.model}-{row.runtime} {recipe.title}" for recipe in space.stock()}
    tf32, polygraphy = builds.get(TF32), f"{row.name} Polygraphy"
    yield job(runtime, space.results / "work" / runtime, "runtime")
    if not space.search_file.exists():
        yield job(search, space.search_file, "search", needs=(runtime,))
    if not space.reference_file.exists():
        yield job(reference, space.reference_file, "reference", needs=(runtime,))
    for recipe, name in builds.items():
        if not space.stock_file(recipe).exists():
            needs = (runtime, tf32) if recipe.builder_flags and not recipe.file else (runtime,)
            yield job(name, space.stock_file(recipe), "stock", recipe.slug, needs=needs)
    if row.polygraphy and args.polygraphy:
        log, needs = space.polygraphy_file, (runtime, reference, tf32)
        yield job(polygraphy, log, "polygraphy", needs=needs, limit=args.polygraphy)
    needs, after = (runtime, reference, search), (*builds.values(), polygraphy)
    yield job(row.name, space.folder / "measure", "measure", needs=needs, after=after)


def warn_of_missing_peers(space: Workspace) -> None:
    """Name the rivals that a row leaves out, since its speed-up may be higher without them."""
    for stock in map(STOCK.__getitem__, space.row.stock_names):
        if not stock.is_available(space.model_folder):
            cause = f"`peers` has not written {stock.file}"
            print(f"{space.row.name}: not compared with {stock.name}, since {cause}", flush=True)


def write_archive(results: Path, archive: Path) -> None:
    """Gather the results, policies, journals and logs, without any engine or model."""
    archive.parent.mkdir(parents=True, exist_ok=True)
    partial = archive.with_suffix(".partial")
    with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as files:
        for path in (Path(top, name) for top, _, names in os.walk(results) for name in names):
            if path.suffix in ARCHIVED:
                with suppress(FileNotFoundError):  # A running job may have moved it.
                    files.writestr(path.relative_to(results).as_posix(), path.read_bytes())
    partial.replace(archive)


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    add, seconds = parser.add_argument, {"type": float, "metavar": "SECONDS"}
    add("models", type=Path, metavar="MODELS")
    add("results", type=Path, metavar="RESULTS")
    add("rows", nargs="*", metavar="ROW")
    add("--parallel", type=int, default=1, metavar="N", help="searches and stock builds at a time")
    add("--limit", **seconds, default=math.inf, help="end the whole run by then")
    add("--job-limit", **seconds, default=math.inf, help="give up one search or build by then")
    add("--polygraphy", **seconds, help="give Polygraphy this long, in the rows marked for it")
    add("--again", action="store_true", help="time rows that have a result again")
    add("--archive", type=Path, metavar="ZIP", help="keep this up to date with the small files")
    add("--flags", type=shlex.split, default=[], help="for autotune, such as --flags='--jobs 3'")
    add(
        "--python",
        nargs=2,
        action="append",
        default=[],
        metavar=("RUNTIME", "PYTHON"),
        help=f"the interpreter for one of {', '.join(RUNTIMES)}",
    )
    add("--backend", choices=["simulate"], help="try the command without a GPU")
    add("--manifest", type=Path, default=MANIFEST, help="another list of rows")
    args = parser.parse_intermixed_args()
    for runtime, python in args.python:
        if runtime not in RUNTIMES:
            parser.error(f"--python takes one of {', '.join(RUNTIMES)}, not {runtime}")
        if not shutil.which(python):
            parser.error(f"--python names {python}, which is not a program")
    if args.parallel < 1:
        parser.error("--parallel must be 1 or more")
    return args


def main(parser: argparse.ArgumentParser) -> None:
    args, started = parse(parser), time.monotonic()
    spaces = [
        Workspace(
            row=row,
            models=args.models.absolute(),
            results=args.results.absolute(),
            simulated_by=args.backend,
            flags=args.flags,
            parallel=args.parallel,
        )
        for row in Manifest.load(args.manifest).select(args.rows)
    ]
    unfinished = {s.row.name: s for s in spaces if args.again or not s.result_file.exists()}
    planned: dict[str, Job] = {}
    for space in unfinished.values():
        files = (space.model_folder / name for name in ("model.onnx", inputs.TUNING, inputs.BLIND))
        if missing := next((path for path in files if not path.exists()), None):
            print(f"{space.row.name}: skipped, since {missing} is missing", flush=True)
        else:
            warn_of_missing_peers(space)
            for job in row_jobs(space, args):
                planned.setdefault(job.name, job)

    def report(job: Job, outcome: Outcome) -> None:
        print(f"{time.monotonic() - started:4.0f} s  {job.name}: {outcome.value}", flush=True)
        if outcome is Outcome.FAILED:
            lines = job.log.read_text("utf-8", "replace").splitlines()[-LOG_LINES:]
            print(*(f"        {line}" for line in [*lines, f"See {job.log}"]), sep="\n", flush=True)
        if outcome is Outcome.DONE and (space := unfinished.pop(job.name, None)):
            print(f"        {tables.one_line(RowResult.load(space.result_file))}", flush=True)
            if args.archive:
                archiver.submit(write_archive, args.results, args.archive)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # No job is left behind, paused.
    try:
        with ThreadPoolExecutor(1) as archiver:
            jobs.run(list(planned.values()), args.parallel, args.limit, report)
    finally:
        if args.archive:
            write_archive(args.results, args.archive)
    if unfinished:
        sys.exit(f"These rows did not finish: {', '.join(unfinished)}")
