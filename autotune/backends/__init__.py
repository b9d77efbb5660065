"""The runtimes that build, run and time a graph. They know nothing of the search."""

from __future__ import annotations

from autotune.backends.base import Backend, Settings
from autotune.backends.machine import has_gpu
from autotune.backends.onnxruntime import OnnxRuntime
from autotune.backends.simulate import Simulate
from autotune.backends.tensorrt import TensorRT
from autotune.errors import BackendError, InputError, some

BACKENDS: dict[str, type[Backend]] = {
    "tensorrt": TensorRT,
    "onnxruntime": OnnxRuntime,
    "simulate": Simulate,
}


def check_name(name: str) -> None:
    if name != "auto" and name not in BACKENDS:
        raise InputError(f"unknown back end {name!r}; use {some(['auto', *BACKENDS])}")


def open_backend(name: str, settings: Settings, *, may_simulate: bool = False) -> Backend:
    """A named back end never falls back, and `auto` simulates only where there is no GPU."""
    check_name(name)
    if name != "auto":
        return BACKENDS[name](settings)
    if not has_gpu():
        if may_simulate:
            return Simulate(settings)
        raise BackendError("this machine has no NVIDIA GPU; to simulate, add --backend simulate")
    reasons = []
    for candidate in (TensorRT, OnnxRuntime):
        try:
            return candidate(settings)
        except BackendError as error:
            reasons.append(str(error))
    raise BackendError(
        f"there is a GPU but no working runtime: {'; '.join(reasons)}. See `autotune doctor`"
    )
