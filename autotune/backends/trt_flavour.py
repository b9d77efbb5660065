"""Everything that differs between TensorRT 10, TensorRT 11 and TensorRT-RTX.

RTX numbers its versions from 1, so each difference is found by its feature, not its version.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from autotune.errors import BackendError, one_line
from autotune.files import write_whole

MODULES = ("tensorrt", "tensorrt_rtx")


def import_tensorrt(prefer_rtx: bool = False) -> Any:
    reasons = []
    for module in reversed(MODULES) if prefer_rtx else MODULES:
        try:
            trt = importlib.import_module(module)
        except (ImportError, OSError) as error:
            reasons.append(one_line(error, 200))
            continue
        if is_rtx(trt) or version_of(trt) >= (10, 0):
            return trt
        reasons.append(f"{module} {trt.__version__} is older than 10.0")
    raise BackendError(f"TensorRT cannot be loaded ({'; '.join(reasons)})")


def is_rtx(trt: Any) -> bool:
    return hasattr(trt, "IRuntimeCache")


def version_of(trt: Any) -> tuple[int, ...]:
    return tuple(int(part) for part in trt.__version__.split(".")[:2])


def set_target(trt: Any, config: Any, target: str) -> None:
    """RTX builds for a named compute capability. Full TensorRT builds for the GPU it runs on."""
    if is_rtx(trt):
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, target), 0)


def build_routes(config: Any) -> str:
    """The JSON that describes the build routes, or nothing where there are none."""
    return str(getattr(config, "all_build_routes", ""))


def set_build_route(trt: Any, config: Any, route: str) -> None:
    if not build_routes(config):
        raise BackendError(
            f"the policy sets a build route, and TensorRT {trt.__version__} has none"
        )
    config.build_route = route


def tensor_type(description: dict[str, Any]) -> str:
    """From the inspector's description of a tensor."""
    return str(description.get("Datatype") or description.get("Format/Datatype") or "")


@contextmanager
def timing_cache(trt: Any, config: Any, path: Path | None) -> Iterator[None]:
    """Share full TensorRT's kernel timings between builds. On RTX it would have no effect."""
    if path is None or is_rtx(trt):
        yield
        return
    cache = config.create_timing_cache(_read(path))
    if cache is None or not config.set_timing_cache(cache, False):  # from another GPU or version
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)
    yield

    def merged(stored: bytes) -> bytes:
        latest = config.get_timing_cache()
        if other := stored and config.create_timing_cache(stored):
            latest.combine(other, False)
        return bytes(latest.serialize())

    _update(path, merged)


def create_context(
    trt: Any, engine: Any, path: Path | None, fallback: bool
) -> tuple[Any, Callable[[], None]]:
    """An execution context, and a function that saves the kernels which RTX compiled for it.

    RTX is made to specialise kernels at once or never: by default it swaps them in mid-run.
    """
    if not is_rtx(trt):
        return engine.create_execution_context(), lambda: None
    config = engine.create_runtime_config()
    strategies = trt.DynamicShapesKernelSpecializationStrategy
    strategy = strategies.NONE if fallback else strategies.EAGER
    config.dynamic_shapes_kernel_specialization_strategy = strategy
    cache = config.create_runtime_cache()
    if path is not None and (stored := _read(path)):
        cache.deserialize(stored)
    config.set_runtime_cache(cache)

    def merged(latest: bytes) -> bytes:
        both = config.create_runtime_cache()
        for part in filter(None, (latest, bytes(cache.serialize()))):
            both.deserialize(part)
        return bytes(both.serialize())

    def save() -> None:
        if path is not None:
            _update(path, merged)

    return engine.create_execution_context(config), save


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _update(path: Path, change: Callable[[bytes], bytes]) -> None:
    with FileLock(path.with_name(f".{path.name}.lock")):
        stored = _read(path)
        if (changed := change(stored)) != stored:
            write_whole(path, changed)
