"""The stock builds: what a user would get without autotune."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import onnx

import autotune
from benchmarks.engines import Runtime, fixed_shape_policy
from benchmarks.inputs import Arrays
from benchmarks.manifest import Row


@dataclass(frozen=True)
class Stock:
    name: str
    precision: str = "fp32"
    tf32: bool = True
    layout: str = "nchw"
    file: str | None = None
    """A graph that the `peers` command writes, which is built as it is."""
    builder_flags: tuple[str, ...] = ()
    """TensorRT 8 builds with these and no constraints, as `trtexec` does."""

    @property
    def title(self) -> str:
        return self.name if self.layout == "nchw" else f"{self.name} in {self.layout.upper()}"

    @property
    def slug(self) -> str:
        return self.title.lower().replace(" ", "-")

    def is_available(self, model_folder: Path) -> bool:
        return self.file is None or (model_folder / self.file).exists()

    def policy(self, sample: Arrays) -> autotune.Policy:
        return fixed_shape_policy(sample, self.precision, tf32=self.tf32, layout=self.layout)


TF32 = Stock("fp32+tf32")
FP16_FLAG = Stock("FP16 flag", "fp16", builder_flags=("FP16",))
STOCK = {
    stock.name: stock
    for stock in (
        Stock("fp16", "fp16"),
        Stock("bf16", "bf16"),
        TF32,
        Stock("fp32", tf32=False),
        FP16_FLAG,
        Stock("AutoCast", file="autocast.onnx"),
        Stock("ORT float16", file="ort_float16.onnx"),
        Stock("ModelOpt INT8", file="modelopt_int8.onnx", builder_flags=("FP16", "INT8")),
        Stock("ORT INT8", file="ort_int8.onnx", builder_flags=("FP16", "INT8")),
    )
}


def stock_builds(row: Row, model_folder: Path) -> list[Stock]:
    """Return the row's stock builds, without those whose graph `peers` has not written."""
    return [
        replace(stock, layout=layout)
        for stock in map(STOCK.__getitem__, row.stock_names)
        for layout in row.layouts
        if stock.is_available(model_folder)
    ]


def build(stock: Stock, backend: Runtime, model_folder: Path, folder: Path, sample: Arrays) -> Path:
    """Build in `folder`, and return the engine's file."""
    policy, graph = stock.policy(sample), model_folder / (stock.file or "model.onnx")
    if stock.precision == "fp32":
        return backend.build(graph, policy, folder, sample)
    converted = folder / "converted.onnx"
    onnx.save(autotune.apply(graph, policy), converted)
    engine = backend.build(converted, policy, folder, sample)
    converted.unlink()
    return engine


def build_with_flags(flags: tuple[str, ...], graph: Path, folder: Path, sample: Arrays) -> Path:
    """Build with TensorRT 8's own API, and return the engine's file."""
    import tensorrt as trt

    logger = trt.Logger(trt.Logger.WARNING)
    trt.init_libnvinfer_plugins(logger, "")
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
    if not parser.parse_from_file(str(graph)):
        raise RuntimeError(f"TensorRT could not parse {graph}: {parser.get_error(0)}")
    for tensor in map(network.get_input, range(network.num_inputs)):
        tensor.shape = sample[tensor.name].shape
    config.add_optimization_profile(builder.create_optimization_profile())
    for flag in flags:
        config.set_flag(getattr(trt.BuilderFlag, flag))
    serialised = builder.build_serialized_network(network, config)
    if serialised is None:
        raise RuntimeError(f"TensorRT could not build {graph}")
    (folder / "model.engine").write_bytes(serialised)
    return folder / "model.engine"
