"""Time the way from tuning to deployment, and check that each step agrees with the one before.

    python benchmarks/deploy.py MODEL SAMPLES.npz OUT --max-err E --spoil WEIGHT

It tunes, builds from the policy, verifies and loads the engine, and builds again with WEIGHT
multiplied by four, which should miss the budget. OUT/fp32 gets a plain fp32 build, for
check_engine.py to time. OUT must be new.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
from inputs import batches

import autotune
from autotune.graph.cpu import cpu_session, run_session


def command(title: str, *arguments: object, status: int = 0) -> None:
    start = time.monotonic()
    words = [sys.executable, "-m", "autotune", *map(str, arguments), "--json"]
    done = subprocess.run(words, stdout=subprocess.PIPE, check=False)
    seconds = time.monotonic() - start
    if done.returncode != status:
        sys.exit(f"{title} ended with {done.returncode}, not {status}")
    found = json.loads(done.stdout)
    figures = status, f"{seconds:.1f}", found["trials"], found["latency_ms"], found["errors"]
    print(f"| {title} | " + " | ".join(map(str, figures)) + " |", flush=True)


def loaded_error(model: Path, samples: Path, folder: Path) -> float:
    reference, run = cpu_session(str(model)), autotune.load(folder)
    pairs = [(run(sample), run_session(reference, sample)) for sample in batches(samples)]
    return max(float(np.abs(a[name] - b[name]).max()) for a, b in pairs for name in b)


def spoiled(model: Path, weight: str, target: Path) -> Path:
    proto = onnx.load(model)
    tensor = next(each for each in proto.graph.initializer if each.name == weight)
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * 4, weight))
    onnx.save(proto, target)
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "samples", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--max-err", required=True)
    parser.add_argument("--spoil", required=True, metavar="WEIGHT")
    parser.add_argument("--backend", default="auto")
    given = parser.parse_args()
    model, out, budget = given.model, given.out, ("--max-err", given.max_err)
    common = "--data", given.samples, "--backend", given.backend
    policy = "--policy", out / "tuned/policy.json"
    out.mkdir(parents=True)

    print("| Step | Status | Seconds | Builds | Latency, ms | Errors |\n|" + "---|" * 6)
    command("tune", model, *common, *budget, "-o", out / "tuned")
    command("build", "build", model, *common, *policy, "-o", out / "release")
    command("verify", "verify", out / "release", "--model", model, *common, *budget)
    print(f"| load | | | | | {loaded_error(model, given.samples, out / 'release')} |", flush=True)
    other = spoiled(model, given.spoil, out / "spoiled.onnx")
    command("other weights", "build", other, *common, *policy, "-o", out / "spoiled", status=1)
    autotune.Policy.uniform("fp32").save(out / "fp32.json")
    plain = "--policy", out / "fp32.json", "--max-err", "1e9"
    command("fp32", "build", model, *common, *plain, "-o", out / "fp32")


if __name__ == "__main__":
    main()
