"""`autotune doctor`: what can run on this machine, and how to get the rest."""

from __future__ import annotations

import importlib.metadata
import platform
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from autotune._version import __version__
from autotune.api.building import build
from autotune.backends import BACKENDS
from autotune.backends.machine import has_gpu
from autotune.errors import AutotuneError
from autotune.policy import Policy

_REMEDIES = {
    "tensorrt": "pip install tensorrt cuda-bindings (or tensorrt-rtx). On a Jetson "
    "use the system's TensorRT, from a virtual environment made with --system-site-packages.",
    "onnxruntime": "pip uninstall -y onnxruntime onnxruntime-gpu && "
    "pip install 'onnxruntime-gpu[cuda,cudnn]' cuda-bindings",
    "simulate": "pip install --force-reinstall onnxruntime",
}


@dataclass(frozen=True)
class BackendHealth:
    name: str
    works: bool
    detail: str
    remedy: str | None = None


@dataclass(frozen=True)
class Health:
    autotune: str
    python: str
    has_gpu: bool
    packages: dict[str, str]
    backends: list[BackendHealth]
    auto: str | None
    """The back end that `auto` takes."""
    warnings: list[str]


def examine_machine() -> Health:
    """Each back end is tried for real, by building and checking a tiny model."""
    packages = {
        name: each.version
        for each in importlib.metadata.distributions()
        if (name := (each.name or "").lower().replace("_", "-")).startswith(
            ("onnx", "tensorrt", "cuda-bindings")
        )
    }
    warnings = []
    if {"onnxruntime", "onnxruntime-gpu"} <= packages.keys():
        warnings.append(
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files: "
            + _REMEDIES["onnxruntime"]
        )
    gpu = has_gpu()
    backends = [_try(name, gpu) for name in BACKENDS]
    usable = [each.name for each in backends if each.works and (each.name != "simulate") == gpu]
    auto = usable[0] if usable else None
    return Health(
        __version__,
        platform.python_version(),
        gpu,
        dict(sorted(packages.items())),
        backends,
        auto,
        warnings,
    )


def _try(backend: str, gpu: bool) -> BackendHealth:
    if backend != "simulate" and not gpu:
        return BackendHealth(
            backend, False, "needs an NVIDIA GPU and its driver", _REMEDIES[backend]
        )
    weight = numpy_helper.from_array(np.ones((8, 8, 1, 1), np.float32), "w")
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 8, 8, 8]) for name in "xy")
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "w"], ["y"])], "tiny", [x], [y], [weight]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    try:
        result = build(model, Policy.uniform("fp16"), max_err=0.1, backend=backend)
    except AutotuneError as error:
        return BackendHealth(backend, False, str(error), _REMEDIES[backend])
    where = result.to_dict()["environment"]
    detail = f"{where['runtime']} {where['version']} on {where['gpu'] or 'the CPU'}"
    return BackendHealth(backend, True, detail)
