"""The benchmark scripts count what they say, and keep timings apart."""

import shlex
import subprocess
import sys

import bound
import numpy as np
import onnx
import together
from inputs import FILES
from nets import net, normal

from autotune.measure.tail import default_risk

RNG = np.random.default_rng(0)


def test_a_batch_that_overflows_counts_with_all_its_rows(tmp_path):
    text = "g (float[4,8] x) => (float[4,8] y) { big = MatMul(x, w) y = MatMul(big, w) }"
    onnx.save(net(text, w=normal(RNG, 8, 8) * 1e4), tmp_path / "model.onnx")
    for name in FILES:
        np.savez(tmp_path / name, x=normal(RNG, 2, 4, 8))
    errors = bound.ladder(tmp_path, "simulate")
    assert errors.shape == (bound.RUNGS, len(FILES) * 2 * 4)
    assert np.isinf(errors[0]).all() and np.isfinite(errors[-1]).all()


def test_resampling_aims_at_the_risk_for_its_number_of_rows():
    rng = np.random.default_rng(0)
    errors = np.outer([*0.7 ** np.arange(12), 0], rng.random(4000) ** -0.3)
    shares = [bound.resampled(errors, rng, 96, 32, None)[0] for _ in range(150)]
    assert np.mean(shares) < default_risk(96)


BUILDER = """
import os, pathlib, time
pathlib.Path("new").write_text(str(os.getpid()))
os.rename("new", "pid")
while not os.path.exists("timed"):
    time.sleep(0.01)
"""
TIMER = """
import pathlib, psutil, time
from autotune.workers.gpu_lock import GpuLock
while not (pid := pathlib.Path("pid")).exists():
    time.sleep(0.01)
builder = psutil.Process(int(pid.read_text()))
for _ in range(100):
    with GpuLock("GPU-0", False, bool):
        time.sleep(0.05)
    with GpuLock("GPU-0", True, bool):
        time.sleep(0.1)
        if (status := builder.status()) == "stopped":
            break
print(status)
pathlib.Path("timed").touch()
"""


def test_together_pauses_the_others_for_a_timing_and_names_a_failure(tmp_path):
    lines = [shlex.join([sys.executable, "-c", code]) for code in (BUILDER, TIMER)]
    command = [sys.executable, together.__file__, "logs", *lines, "exit 2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (tmp_path / "logs/1.log").read_text() == "stopped\n"
    assert (done.returncode, done.stderr) == (1, "failed: exit 2\n")
