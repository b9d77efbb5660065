"""The benchmarks count what they say and keep timings apart, and the manual gives their results."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from nets import net, normal

import autotune

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks are for Linux")


def python(*arguments, cwd=ROOT):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)


def benchmarks(*arguments, cwd=ROOT):
    return python("-m", "benchmarks", *arguments, cwd=cwd)


def test_the_tables_are_those_of_the_committed_results():
    done = benchmarks("tables", "--check")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("command", ["bound", "refit", "searches"])
def test_a_command_that_uses_internal_names_still_starts(command):
    done = benchmarks(command, "--help")
    assert done.stdout.startswith(f"usage: python -m benchmarks {command}"), done.stderr


def test_new_results_reach_the_pages_and_the_policies(tmp_path):
    for folder in ("benchmarks", "docs", "policies"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    name, new = "minilm-rtx-half.json", tmp_path / "new"
    result = json.loads((ROOT / "benchmarks/results" / name).read_text())
    result["winner"].update(ms=98.76, tuning_error=0.01)
    result.update(seconds=30, stock=[], rival=None, polygraphy={"builds": 7, "seconds": 90})
    (new / "policies").mkdir(parents=True)
    (new / "policies" / name).write_text("the new policy")

    (new / name).write_text(json.dumps({**result, "gpu": None}))
    assert "is simulated" in benchmarks("tables", new, cwd=tmp_path).stderr

    (new / name).write_text(json.dumps(result))
    assert benchmarks("tables", new, cwd=tmp_path).returncode == 0
    assert "| 98.76 ms |" in (tmp_path / "README.md").read_text()
    page = (tmp_path / "docs/benchmarks.md").read_text()
    assert page.count("| 98.760 ± ") == 2
    assert "| Polygraphy, stopped early | not met |  | 7 | 1.5 |" in page
    assert (tmp_path / "policies" / name).read_text() == "the new policy"

    shutil.copy(ROOT / "README.md", tmp_path)
    assert "README.md differs" in benchmarks("tables", "--check", cwd=tmp_path).stderr


def test_a_row_is_measured_though_another_fails_and_is_not_measured_twice(tmp_path):
    rng, folder, results = np.random.default_rng(0), tmp_path / "tiny", tmp_path / "results"
    folder.mkdir()
    text = "g (float[4,8] x) => (float[4,8] y) { hidden = MatMul(x, w) y = MatMul(hidden, w) }"
    weight, blind = normal(rng, 8, 8), normal(rng, 2, 4, 8)
    blind[1, :3] *= 1e6  # These three rows overflow fp16.
    onnx.save(net(text, w=weight), folder / "model.onnx")
    np.savez(folder / "samples.npz", x=normal(rng, 4, 4, 8))
    np.savez(folder / "blind.npz", x=blind)
    row = {"model": "tiny", "runtime": "rtx", "budget": 10, "stock": ["fp16", "AutoCast"]}
    rows = [{**row, "label": "bad", "flags": ["--no-such-flag"]}, {**row, "label": "good"}]
    manifest, archive = tmp_path / "rows.json", tmp_path / "small.zip"
    manifest.write_text(json.dumps({"titles": {}, "rows": rows}))
    options = "--manifest", manifest, "--backend", "simulate", "--archive", archive

    done = benchmarks("run", tmp_path, results, *options, "--parallel", 3)
    assert done.stderr == "These rows did not finish: tiny-rtx-bad\n", done.stdout
    assert "tiny-rtx-good: not compared with AutoCast, since `peers` has not" in done.stdout
    result = json.loads((results / "tiny-rtx-good.json").read_text())
    (fp16,) = result["stock"]
    assert (result["met"], result["rival"], result["gpu"]) == (True, "fp16", None)
    assert (fp16["blind_over"], fp16["blind_items"], fp16["blind_error"]) == (3, 8, "Infinity")
    assert 1e-5 < fp16["tuning_error"] < 0.1 and fp16["ms"] is None
    assert result["builds"] >= 1 and result["autotune"] == autotune.__version__
    with zipfile.ZipFile(archive) as files:
        names = set(files.namelist())
    assert names >= {"policies/tiny-rtx-good.json", "work/tiny-rtx-good/tuned/study.journal"}
    assert "work/tiny-rtx-bad/search.log" in names and not any(".onnx" in name for name in names)

    again = benchmarks("run", tmp_path, results, "*-good", *options)
    assert (again.returncode, again.stdout) == (0, "")


SCHEDULER = """
import json, pathlib, sys
from benchmarks.jobs import Job, run
folder, jobs = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2])
jobs = [
    Job(name, (sys.executable, "-c", code, str(folder)), folder / f"{name}.log", **options)
    for name, (code, options) in jobs.items()
]
outcomes = {}
run(jobs, 2, float(sys.argv[3]), lambda job, outcome: outcomes.update({job.name: outcome.name}))
print(json.dumps(outcomes))
"""
BUILDER = """
import os, pathlib, sys, time
os.chdir(sys.argv[1])
pathlib.Path("new").write_text(str(os.getpid()))
os.rename("new", "pid")
while not os.path.exists("timed"):
    time.sleep(0.01)
"""
TIMER = """
import os, pathlib, psutil, sys, time
from autotune.execute.gpu_lock import GpuLock
from benchmarks.jobs import machine_to_itself
os.chdir(sys.argv[1])
while not (pid := pathlib.Path("pid")).exists():
    time.sleep(0.01)
builder = psutil.Process(int(pid.read_text()))
def becomes(is_stopped):
    for _ in range(1000):
        if (builder.status() == "stopped") == is_stopped:
            return True
        time.sleep(0.01)
with GpuLock("GPU-0", True, bool):
    print(becomes(True))
with GpuLock("GPU-0", False, bool):
    print(becomes(False))
with machine_to_itself():
    print(becomes(True))
pathlib.Path("timed").touch()
"""
ENDLESS = "import time; time.sleep(200)"


def outcomes(folder, seconds=100, **jobs):
    return json.loads(python("-c", SCHEDULER, folder, json.dumps(jobs), seconds).stdout)


def test_the_other_jobs_are_paused_for_a_timing(tmp_path):
    ended = outcomes(tmp_path, builder=(BUILDER, {}), timer=(TIMER, {}))
    assert ended == {"builder": "DONE", "timer": "DONE"}
    assert (tmp_path / "timer.log").read_text().split() == ["True"] * 3


def test_a_job_that_runs_out_of_time_costs_only_those_that_need_it(tmp_path):
    slow, needs, after = (ENDLESS, {"limit": 0.2}), {"needs": ["slow"]}, {"after": ["slow"]}
    ended = outcomes(tmp_path, slow=slow, needs=("", needs), after=("", after))
    assert ended == {"slow": "TIMED_OUT", "needs": "SKIPPED", "after": "DONE"}
    assert outcomes(tmp_path, 0.2, slow=(ENDLESS, {})) == {"slow": "TIMED_OUT"}
