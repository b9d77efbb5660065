"""How much larger the largest error is on unseen inputs, in simulation on the CPU.

    python benchmarks/margin.py MODELS [NAME ...]

The rows of each model's samples.npz are split in half at random, many times, under two policies.
For each margin it prints how often an engine that just meets its aim on one half keeps to the
budget on the other. No other inputs are read.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
from inputs import batches

import autotune
from autotune.graph.cpu import cpu_session, run_session
from autotune.graph.load import load_model
from autotune.precision.rounding import simulated
from autotune.search.acceptance import default_aim

MARGINS = np.array([0, 0.3, 0.5, 0.7])
POLICIES = (
    autotune.Policy.uniform("fp32"),
    autotune.Policy(default="fp32", operators=dict.fromkeys(("MatMul", "Gemm", "Conv"), "fp16")),
)


def ratios(folder: Path) -> tuple[np.ndarray, float]:
    """Unseen over seen error for each split, and the largest error over the RMS."""
    samples, rng = batches(folder / "samples.npz"), np.random.default_rng(0)

    def rows(model: str | bytes) -> np.ndarray:
        session = cpu_session(model)
        runs = [run_session(session, sample).values() for sample in samples]
        return np.vstack([np.hstack([a.reshape(len(a), -1) for a in run]) for run in runs])

    expected, found, crests = rows(str(folder / "model.onnx")), [], []
    for policy in POLICIES:
        mixed = autotune.apply(folder / "model.onnx", policy)
        stand_in = simulated(load_model(mixed), tf32=True).to_proto().SerializeToString()
        gaps = np.abs(rows(stand_in) - expected)
        if np.isfinite(errors := gaps.max(axis=1)).all():
            crests.append(gaps.max() / np.sqrt(np.square(gaps, dtype=np.float64).mean()))
            halves = [rng.permutation(errors).reshape(2, -1).max(axis=1) for _ in range(1000)]
            found += [unseen / seen for seen, unseen in halves]
    return np.array(found), float(np.median(crests))


def main(models: Path, names: list[str]) -> None:
    columns = ["Model", "Largest / RMS", "Default margin", "Holds", *map("At {:g}".format, MARGINS)]
    print("| " + " | ".join(columns) + " |\n|" + "---|" * len(columns))
    for name in names or ("resnet18", "dinov2", "minilm", "whisper", "t5"):
        found, crest = ratios(models / name)
        default = 1 - default_aim(crest)
        within = (found[:, None] * (1 - np.append(default, MARGINS)) <= 1).mean(axis=0)
        shares = " | ".join(f"{share:.0%}" for share in within)
        print(f"| {name} | {crest:.0f} | {default:.2f} | {shares} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
