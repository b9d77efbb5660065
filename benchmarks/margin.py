"""How much larger the largest error is on unseen inputs, in simulation on the CPU.

    python benchmarks/margin.py MODELS [NAME ...]

The rows of each model's samples.npz are split in half at random, many times, under two policies.
For each margin it prints how often an engine that just meets its aim on one half keeps to the
budget on the other. fresh.npz is not read, so that it stays a fair test of the default.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
from inputs import batches

import autotune
from autotune.graph.cpu import cpu_session, run_session
from autotune.graph.load import load_model
from autotune.graph.rounding import simulated

MARGINS = np.array([0, 0.1, 0.2, 0.3, 0.4, 0.5])
POLICIES = (
    autotune.Policy.uniform("fp32"),
    autotune.Policy(default="fp32", operators=dict.fromkeys(("MatMul", "Gemm", "Conv"), "fp16")),
)


def ratios(folder: Path) -> np.ndarray:
    samples, rng = batches(folder / "samples.npz"), np.random.default_rng(0)

    def rows(model: str | bytes) -> np.ndarray:
        session = cpu_session(model)
        runs = [run_session(session, sample).values() for sample in samples]
        return np.vstack([np.hstack([a.reshape(len(a), -1) for a in run]) for run in runs])

    expected, found = rows(str(folder / "model.onnx")), []
    for policy in POLICIES:
        mixed = autotune.apply(folder / "model.onnx", policy)
        stand_in = simulated(load_model(mixed), tf32=True).to_proto().SerializeToString()
        errors = np.abs(rows(stand_in) - expected).max(axis=1)
        if np.isfinite(errors).all():
            halves = [rng.permutation(errors).reshape(2, -1).max(axis=1) for _ in range(1000)]
            found += [unseen / seen for seen, unseen in halves]
    return np.array(found)


def main(models: Path, names: list[str]) -> None:
    print("| Margin | " + " | ".join(map(str, MARGINS)) + " |\n|" + "---|" * (len(MARGINS) + 1))
    for name in names or ("minilm", "dinov2", "whisper", "t5", "resnet18"):
        within = (ratios(models / name)[:, None] * (1 - MARGINS) <= 1).mean(axis=0)
        print(f"| {name} | " + " | ".join(f"{share:.0%}" for share in within) + " |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
