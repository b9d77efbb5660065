"""Export the benchmark models to fp32 ONNX, with real inputs.

    python benchmarks/export.py OUT [NAME ...]

Install requirements-export.txt and the Debian packages that sources.py names and credits. The
weights come from huggingface.co.

    name      weights                        exporter     batches  batch shape
    minilm    Xenova/all-MiniLM-L6-v2        (published)  4        32 x 128 tokens
    resnet18  timm/resnet18.a1_in1k          TorchScript  4        32 x 3 x 224 x 224
    resnet50  microsoft/resnet-50            TorchScript  4        24 x 3 x 224 x 224
    dinov2    facebook/dinov2-small          dynamo       4        16 x 3 x 224 x 224
    whisper   openai/whisper-tiny, encoder   dynamo       4        4 x 80 x 3000
    t5        google/flan-t5-small, encoder  TorchScript  4        32 x 128 tokens
    distilbert distilbert-base-uncased, SST-2 TorchScript 4        32 x 128 tokens
    vit       google/vit-base-patch16-224    dynamo       2        1 x 3 x 224 x 224
    detr      facebook/detr-resnet-50        TorchScript  2        1 x 3 x 320 x 320

OUT/NAME gets model.onnx, samples.npz to tune on, fresh.npz and blind.npz to test on, and
expected.npz, the outputs for all three. Read these with inputs.batches. The photographs run out
after one blind batch for resnet18, and none for vit and detr. Only the batch axis is dynamic,
except in minilm, which is copied unmodified. Each model is checked against PyTorch with ONNX
Runtime.
"""

import argparse
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import inputs
import numpy as np
import onnx
import onnxruntime
import sources
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

Arrays = dict[str, np.ndarray]

TOKENS = 128
TOLERANCE = 1e-3  # Largest error against PyTorch, relative to the output's largest magnitude.

MINILM = "Xenova/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
T5 = "google/flan-t5-small"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DETR = "facebook/detr-resnet-50"


@dataclass(frozen=True)
class Recipe:
    network: Callable[[], torch.nn.Module]
    items: Callable[[int], Arrays]  # That many distinct items in stored form, keyed by input name.
    exporter: Literal["dynamo", "torchscript"] | Callable[[], str]  # Or fetches a published file.
    batch_size: int
    batch_counts: tuple[int, ...] = (4, 4, 4)  # For each of inputs.FILES.
    outputs: tuple[str, ...] = ("last_hidden_state",)


class Positional(torch.nn.Module):
    """Gives a transformers model the tensors-in, tensors-out signature that ONNX needs."""

    def __init__(self, model: torch.nn.Module, names: list[str], outputs: tuple[str, ...]) -> None:
        super().__init__()
        self.model = model
        self.names = names
        self.outputs = outputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(**dict(zip(self.names, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs)


def from_timm(key: str) -> str:
    """Rename a timm ResNet weight for transformers' ResNet, which needs no torchvision."""
    key = re.sub(r"^conv1\.", "embedder.embedder.convolution.", key)
    key = re.sub(r"^bn1\.", "embedder.embedder.normalization.", key)
    key = re.sub(r"^layer(\d)\.", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers.", key)
    key = re.sub(r"\.conv(\d)\.", lambda m: f".layer.{int(m[1]) - 1}.convolution.", key)
    key = re.sub(r"\.bn(\d)\.", lambda m: f".layer.{int(m[1]) - 1}.normalization.", key)
    key = key.replace(".downsample.0.", ".shortcut.convolution.")
    return key.replace(".downsample.1.", ".shortcut.normalization.")


def resnet18() -> torch.nn.Module:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config)
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model.classifier[1].load_state_dict(
        {key: weights.pop(f"fc.{key}") for key in ("weight", "bias")}
    )
    model.resnet.load_state_dict({from_timm(key): value for key, value in weights.items()})
    return model


def detr() -> torch.nn.Module:
    settings, _ = transformers.DetrConfig.get_config_dict(DETR)
    settings.pop("backbone", None)
    settings["backbone_config"] = transformers.ResNetConfig(out_features=["stage4"])
    prefix = "model.backbone.conv_encoder.model."
    weights = {
        prefix + from_timm(key.removeprefix(prefix)) if key.startswith(prefix) else key: value
        for key, value in load_file(hf_hub_download(DETR, "model.safetensors")).items()
        if not key.endswith("num_batches_tracked")
    }
    model, report = transformers.DetrForObjectDetection.from_pretrained(
        None,
        config=transformers.DetrConfig(**settings),
        state_dict=weights,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise RuntimeError(f"{DETR} has no weights for {sorted(report['missing_keys'])}")
    return model


def tokens(repo: str, names: list[str], count: int) -> Arrays:
    encoded = transformers.AutoTokenizer.from_pretrained(repo)(
        sources.passages(count), padding="max_length", truncation=True, max_length=TOKENS
    )
    return {name: np.array(encoded[name], np.int64) for name in names}


def mel_features(count: int) -> Arrays:
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)
    mel = extractor(sources.speech(count), sampling_rate=sources.SAMPLE_RATE, return_tensors="np")
    return {"input_features": mel["input_features"].astype(np.float16)}


def vit_pixels(count: int) -> Arrays:
    # This ViT takes pixels in [-1, 1]; stored as uint8 they would get ImageNet's normalisation.
    return {"pixel_values": (sources.whole_photos(count, 224) / 127.5 - 1).astype(np.float16)}


RECIPES = {
    "minilm": Recipe(
        lambda: transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"),
        lambda count: tokens(MINILM, ["input_ids", "attention_mask", "token_type_ids"], count),
        exporter=lambda: hf_hub_download(MINILM, "onnx/model.onnx"),
        batch_size=32,
    ),
    "resnet18": Recipe(
        resnet18,
        lambda count: {"pixel_values": sources.photo_tiles(count, 224)},
        exporter="torchscript",
        batch_size=32,
        batch_counts=(4, 4, 1),
        outputs=("logits",),
    ),
    "resnet50": Recipe(
        lambda: transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50"),
        lambda count: {"pixel_values": sources.photo_tiles(count, 224)},
        exporter="torchscript",
        batch_size=24,
        outputs=("logits",),
    ),
    "dinov2": Recipe(
        lambda: transformers.AutoModel.from_pretrained("facebook/dinov2-small"),
        lambda count: {"pixel_values": sources.photo_tiles(count, 224)},
        exporter="dynamo",
        batch_size=16,
    ),
    "whisper": Recipe(
        lambda: transformers.WhisperModel.from_pretrained(WHISPER).encoder,
        mel_features,
        exporter="dynamo",
        batch_size=4,
    ),
    "t5": Recipe(
        lambda: transformers.T5EncoderModel.from_pretrained(T5),
        lambda count: tokens(T5, ["input_ids", "attention_mask"], count),
        exporter="torchscript",
        batch_size=32,
    ),
    "distilbert": Recipe(
        lambda: transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT),
        lambda count: tokens(DISTILBERT, ["input_ids", "attention_mask"], count),
        exporter="torchscript",
        batch_size=32,
        outputs=("logits",),
    ),
    "vit": Recipe(
        lambda: transformers.ViTForImageClassification.from_pretrained(
            "google/vit-base-patch16-224"
        ),
        vit_pixels,
        exporter="dynamo",
        batch_size=1,
        batch_counts=(2, 2),
        outputs=("logits",),
    ),
    "detr": Recipe(
        detr,
        lambda count: {"pixel_values": sources.whole_photos(count, 320)},
        exporter="torchscript",
        batch_size=1,
        batch_counts=(2, 2),
        outputs=("logits", "pred_boxes"),
    ),
}


def write_inputs(recipe: Recipe, folder: Path) -> None:
    items, start = recipe.items(sum(recipe.batch_counts) * recipe.batch_size), 0
    stacks = {name: a.reshape(-1, recipe.batch_size, *a.shape[1:]) for name, a in items.items()}
    for file, count in zip(inputs.FILES, recipe.batch_counts, strict=False):
        np.savez_compressed(folder / file, **{n: a[start:][:count] for n, a in stacks.items()})
        start += count


def write_model(recipe: Recipe, network: Positional, batch: Arrays, path: Path) -> None:
    if callable(recipe.exporter):
        shutil.copyfile(recipe.exporter(), path)
        return
    # Two items, because the exporters take an axis of length 1 to be constant.
    example = tuple(torch.from_numpy(array[[0, -1]]) for array in batch.values())
    if recipe.exporter == "dynamo":
        axes = tuple({0: "batch"} for _ in example)
        options = {"dynamo": True, "opset_version": 18, "dynamic_shapes": (axes,)}
    else:
        named_axes = {name: {0: "batch"} for name in [*batch, *recipe.outputs]}
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": named_axes}
    torch.onnx.export(
        network,
        example,
        path,
        input_names=list(batch),
        output_names=list(recipe.outputs),
        external_data=False,
        verbose=False,
        **options,
    )
    # The TorchScript exporter invents symbols for output axes whose length it cannot infer.
    model = onnx.load(path)
    with torch.no_grad():
        results = network(*example)
    for output, result in zip(model.graph.output, results, strict=True):
        for axis in range(1, result.ndim):
            output.type.tensor_type.shape.dim[axis].dim_value = result.shape[axis]
    onnx.save(model, path)


def error_against_torch(network: Positional, batch: Arrays, path: Path) -> float:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    actual = session.run(network.outputs, batch)
    with torch.no_grad():
        expected = [t.numpy() for t in network(*map(torch.from_numpy, batch.values()))]
    errors = [np.abs(a - e).max() / np.abs(e).max() for a, e in zip(actual, expected, strict=True)]
    return float(np.max(errors))


def write_expected(folder: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    paths = filter(Path.exists, (folder / file for file in inputs.FILES))
    results = [session.run(None, batch) for path in paths for batch in inputs.batches(path)]
    stacks = zip(session.get_outputs(), zip(*results, strict=True), strict=True)
    np.savez(folder / inputs.EXPECTED, **{output.name: stack for output, stack in stacks})


def export(recipe: Recipe, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_inputs(recipe, folder)
    example = inputs.batches(folder / "samples.npz")[0]
    network = Positional(recipe.network(), list(example), recipe.outputs).eval()
    path = folder / "model.onnx"
    write_model(recipe, network, example, path)
    onnx.checker.check_model(path)
    error = error_against_torch(network, inputs.batches(folder / "fresh.npz")[0], path)
    if not error <= TOLERANCE:
        raise SystemExit(f"{path} differs from PyTorch by {error:.1e} (limit {TOLERANCE:.0e})")
    write_expected(folder)
    nodes = len(onnx.load(path).graph.node)
    print(f"{path}: {nodes} nodes, {error:.1e} from PyTorch", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: every model")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in RECIPES]:
        parser.error(f"unknown model {', '.join(unknown)}; choose from {', '.join(RECIPES)}")
    for name in args.names or RECIPES:
        export(RECIPES[name], args.out / name)


if __name__ == "__main__":
    main()
