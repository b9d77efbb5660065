"""Parsing an ONNX file and building a strongly typed TensorRT engine from it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from autotune.backends import trt_flavour
from autotune.backends.base import Settings
from autotune.errors import BackendError, InputError, one_line
from autotune.policy import Options
from autotune.tensors import Tensors


class Log:
    """Keeps TensorRT's errors, since a call that fails only returns None or False."""

    def __init__(self, trt: Any) -> None:
        self._errors: list[str] = []
        errors = self._errors

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(message)

        self.logger = Logger()

    def failure(self, action: str) -> BackendError:
        said = " | ".join(dict.fromkeys(self._errors)) or "it gave no reason"
        self.clear()
        return BackendError(f"TensorRT could not {action}: {one_line(said, 900)}")

    def clear(self) -> None:
        self._errors.clear()


_logs: dict[str, Log] = {}


def log_for(trt: Any) -> Log:
    """TensorRT keeps the first logger that it is given for the life of the process."""
    if trt.__name__ not in _logs:
        _logs[trt.__name__] = Log(trt)
        trt.init_libnvinfer_plugins(_logs[trt.__name__].logger, "")
    return _logs[trt.__name__]


def load_plugins(trt: Any, plugins: Sequence[Path]) -> None:
    for path in plugins:
        try:
            library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)  # enough if it registers itself
        except OSError as error:
            raise InputError(f"cannot load plugin {path}: {one_line(error)}") from None
        if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
            trt.get_plugin_registry().load_library(str(path))


def build_engine(
    trt: Any,
    model: Path,
    options: Options,
    samples: Sequence[Tensors],
    settings: Settings,
    target: str = "CURRENT",
) -> Any:
    """Return the serialised engine. With a named `target`, RTX builds without a GPU."""
    log = log_for(trt)
    log.clear()
    builder = trt.Builder(log.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log.logger)
    if not parser.parse_from_file(str(model)):
        raise log.failure("parse the model")

    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if options.tf32:
        config.set_flag(trt.BuilderFlag.TF32)
    else:
        config.clear_flag(trt.BuilderFlag.TF32)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    if options.build_route:
        trt_flavour.set_build_route(trt, config, options.build_route)
    if settings.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace)
    trt_flavour.set_target(trt, config, target)
    _set_shapes(builder, network, config, options, samples)

    with trt_flavour.timing_cache(trt, config, settings.cache):
        engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise log.failure("build the engine")
    return engine


def _set_shapes(
    builder: Any, network: Any, config: Any, options: Options, samples: Sequence[Tensors]
) -> None:
    """An input whose range is one shape is made static, which gives the builder most freedom."""
    profile = builder.create_optimization_profile()
    needed = False
    for index in range(network.num_inputs):
        tensor = network.get_input(index)
        shapes = options.profile.get(tensor.name)
        if shapes and shapes.min == shapes.max:
            tensor.shape = shapes.opt
        elif shapes:
            profile.set_shape(tensor.name, shapes.min, shapes.opt, shapes.max)
            needed = True
        if tensor.is_shape_tensor:
            values = np.stack([sample[tensor.name].reshape(-1) for sample in samples])
            bounds = (values.min(axis=0), values[0], values.max(axis=0))
            profile.set_shape_input(tensor.name, *(bound.tolist() for bound in bounds))
            needed = True
    if needed:
        config.add_optimization_profile(profile)
