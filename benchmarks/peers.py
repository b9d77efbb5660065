"""Convert the benchmark models to fp16 with other tools, for comparison.

    python benchmarks/peers.py OUT [NAME ...]

Reads what export.py wrote to OUT/NAME and adds, with fp32 inputs and outputs and the same axes:

    autocast.onnx     NVIDIA ModelOpt AutoCast, default thresholds, calibrated on samples.npz
    ort_float16.onnx  onnxruntime.transformers.float16, default block list

A peer that raises an error leaves its message in PEER.failed instead.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import inputs
import numpy as np
import onnx
from modelopt.onnx.autocast import convert_to_mixed_precision
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

MODELS = ["minilm", "resnet18", "dinov2", "whisper", "t5"]


def autocast(folder: Path) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as calibration:
        for index, batch in enumerate(inputs.batches(folder / "samples.npz")):
            np.savez(Path(calibration, f"{index}.npz"), **batch)
        return convert_to_mixed_precision(
            str(folder / "model.onnx"),
            low_precision_type="fp16",
            keep_io_types=True,
            calibration_data=calibration,
            # Otherwise every activation of every batch is held in memory at once.
            calibrate_per_node=True,
        )


def ort_float16(folder: Path) -> onnx.ModelProto:
    model = OnnxModel(
        convert_float_to_float16(onnx.load(folder / "model.onnx"), keep_io_types=True)
    )
    # The converter appends its casts out of order; ONNX Runtime's own tools sort when they save.
    model.topological_sort()
    return model.model


PEERS: dict[str, Callable[[Path], onnx.ModelProto]] = {
    "autocast": autocast,
    "ort_float16": ort_float16,
}


def convert(peer: str, folder: Path) -> None:
    result, failure = folder / f"{peer}.onnx", folder / f"{peer}.failed"
    result.unlink(missing_ok=True)
    failure.unlink(missing_ok=True)
    try:
        model = PEERS[peer](folder)
    except Exception as error:
        failure.write_text(f"{type(error).__name__}: {error}\n", encoding="utf-8")
        print(f"{failure}: {error}", flush=True)
    else:
        onnx.save(model, result)
        print(f"{result}: {len(model.graph.node)} nodes", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(MODELS)}")
    args = parser.parse_args()
    folders = [args.out / name for name in args.names or MODELS]
    for folder in folders:
        for path in (folder / "model.onnx", folder / "samples.npz"):
            if not path.is_file():
                parser.error(f"{path} is missing: run export.py first")
    for folder in folders:
        for peer in PEERS:
            convert(peer, folder)


if __name__ == "__main__":
    main()
