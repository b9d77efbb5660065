"""A stand-in for a GPU runtime, which computes on the CPU, invents timings and fails on request."""

from __future__ import annotations

import ctypes
import json
import os
import resource
import signal
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from autotune.runtimes.base import Runner
from autotune.runtimes.capabilities import Capabilities, Traits
from autotune.runtimes.simulate import Simulate
from autotune.spec.errors import BackendError
from autotune.spec.summary import Environment

REFUSAL = "Error Code 10: could not find any implementation"


@dataclass(frozen=True)
class Rig:
    """Opens a stand-in runtime, and writes what its back ends do to a diary.

    The steps are `build`, `trial` (the end of a measurement) and `confirm`. `faults` maps a step,
    or a step and its turn in this run counting from 1, to the name of a fault.
    """

    diary: Path
    faults: dict = field(default_factory=dict)
    gpu: str = "Paper GPU"
    version: str = "1.0"
    slowness: float = 1.0
    slows_after: int | None = None
    """The number of builds after which everything takes twice as long."""
    builds_use_gpu: bool = False
    also_offers: tuple[str, ...] = ()
    alternatives: tuple[dict, ...] = ()
    runtime: str = ""
    """The runtime whose rewrites it gets."""

    def __call__(self, settings):
        return _Backend(settings, self)

    def entries(self, step):
        lines = self.diary.read_text().split("\n")[:-1] if self.diary.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["step"] == step]

    def keys(self, step):
        """The key of the policy in hand at each such step."""
        return [entry["key"] for entry in self.entries(step)]

    def release(self):
        """End the fault `wait`."""
        self.diary.with_suffix(".go").touch()

    def step(self, step, engine):
        scratch = engine.parent.parent
        entry = {
            "step": step,
            "key": engine.parent.name,
            "pid": os.getpid(),
            "engines": len(list(scratch.glob("*/model.onnx"))),
        }
        with self.diary.open("a") as stream:
            stream.write(json.dumps(entry) + "\n")
        turn = self.entries(step).index(entry) + 1
        fault = self.faults.get((step, turn), self.faults.get(step))
        if fault is not None:
            getattr(self, f"_{fault}")(engine)

    def _segfault(self, engine):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        print("illegal memory access in kernel 7", file=sys.stderr, flush=True)
        ctypes.string_at(0)

    def _hang(self, engine):
        while True:
            ctypes.PyDLL(None).pause()  # with the interpreter's lock held, as a library may

    def _dawdle(self, engine):
        time.sleep(0.5)

    def _out_of_memory(self, engine):
        os.kill(os.getpid(), signal.SIGKILL)

    def _no_mapping(self, engine):
        raise OSError(12, "Cannot allocate memory")

    def _refuse(self, engine):
        raise BackendError(REFUSAL)

    def _full_disk(self, engine):
        Path("/dev/full").write_bytes(b"engine")

    def _chatter(self, engine):
        os.write(1, b"[I] trying tactic 3\n")

    def _wait(self, engine):
        while not self.diary.with_suffix(".go").exists():
            time.sleep(0.02)

    def _unstable(self, engine):
        engine.with_name("unstable").touch()


class _Backend(Simulate):
    def __init__(self, settings, rig):
        super().__init__(settings)
        self.rig = rig

    def environment(self):
        rig = self.rig
        return Environment(backend="onnxruntime", runtime="Paper", version=rig.version, gpu=rig.gpu)

    def gpu_id(self):
        return f"GPU-{self.rig.diary.stem}"

    def capabilities(self):
        forms = (
            "compensated_weights",
            "compensated_input",
            "compensated_fp16",
            "compensated_concat",
        )
        return Capabilities(
            offered=("fp16", "bf16", "fp32", *forms, *self.rig.also_offers),
            alternatives=self.rig.alternatives,
            builds_use_gpu=self.rig.builds_use_gpu,
            runtime=self.rig.runtime,
            traits=Traits(fuses=False, fp16_sum_length=2000, tf32_gates_fp16=True),
        )

    def build(self, model, folder, options, samples):
        built = super().build(model, folder, options, samples)
        self.rig.step("build", built.engine)
        return built

    def load(self, engine, options, *, cached=True, fallback=False):
        if not cached:
            self.rig.step("confirm", engine)
        return _Runner(super().load(engine, options), self.rig, engine, options)


class _Runner(Runner):
    def __init__(self, inner, rig, engine, options):
        self._inner, self._rig, self._engine = inner, rig, engine
        self.bindings = inner.bindings
        self._unstable, self._runs = engine.with_name("unstable").exists(), 0
        weights = sum(len(each.raw_data) for each in onnx.load(engine).graph.initializer)
        self._ms = weights / 1000 * (0.9 if options.tf32 else 1) * rig.slowness

    def run(self, inputs):
        self._runs += 1
        outputs = self._inner.run(inputs)
        if self._unstable and self._runs % 3 == 0:
            return {name: array + 1 for name, array in outputs.items()}
        return outputs

    replay = run

    def time(self, inputs, seconds):
        rig = self._rig
        slowed = rig.slows_after is not None and len(rig.entries("build")) > rig.slows_after
        return [self._ms * (1 + slowed) * jitter for jitter in (0.99, 1, 1.01)]

    def kernels(self, inputs):
        self._rig.step("trial", self._engine)
        return []

    def close(self):
        self._inner.close()
