"""What the machine has, found without starting CUDA in this process."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pynvml

T = TypeVar("T")

_JETSON = Path("/etc/nv_tegra_release")


def has_gpu() -> bool:
    """True also where the driver is broken, so that such a machine never simulates unasked."""
    if _ask(lambda: int(pynvml.nvmlDeviceGetCount()), 0):
        return True
    return shares_memory() or any(Path("/dev").glob("nvidia[0-9]*"))


def shares_memory() -> bool:
    """A Jetson's GPU uses the host's memory."""
    return _JETSON.exists()


def free_gpu_bytes(gpu_id: str) -> int | None:
    return _ask(lambda: int(pynvml.nvmlDeviceGetMemoryInfo(_handle(gpu_id)).free), None)


def gpu_processes(gpu_id: str) -> int:
    """In a container the driver reports the host's process ids, so only their count is of use."""
    return _ask(lambda: len(pynvml.nvmlDeviceGetComputeRunningProcesses(_handle(gpu_id))), 0)


def _handle(gpu_id: str) -> Any:
    return pynvml.nvmlDeviceGetHandleByUUID(gpu_id)


def _ask(question: Callable[[], T], otherwise: T) -> T:
    try:
        pynvml.nvmlInit()
        try:
            return question()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return otherwise
