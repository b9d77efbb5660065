"""Reading an ONNX file, and saying plainly what is wrong with one that cannot be read."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, numpy_helper

from autotune.errors import InputError, one_line
from autotune.graph.infer import infer_types
from autotune.graph.model import Model, graphs, subgraphs
from autotune.graph.normalise import normalise, simplify_casts
from autotune.graph.weights import Extent, Weight, numpy_type

ModelSource = str | os.PathLike[str] | ModelProto

OLDEST_OPSET = 9
MOST_FILE_BYTES = 2**31 - 1
ENGINE_SIGNATURES = tuple(bytes([letter]) + b"trt" for letter in range(ord("a"), ord("z") + 1))

_LFS = b"version https://git-lfs"
_SIGNATURES = {
    _LFS: "is a Git LFS pointer, not the model; run `git lfs pull`",
    b"PK\x03\x04": "is a zip archive, such as a PyTorch checkpoint; export it with "
    "torch.onnx.export",
    **{
        b"\x80" + bytes([protocol]): "is a pickle, such as a PyTorch checkpoint; export it with "
        "torch.onnx.export"
        for protocol in (2, 3, 4, 5)
    },
    **dict.fromkeys(
        ENGINE_SIGNATURES, "is a TensorRT engine; give the ONNX model it was built from"
    ),
    b"\x1f\x8b": "is compressed with gzip; unpack it",
    b"\x89HDF": "is an HDF5 file, such as a Keras model; export it to ONNX",
    b"\x93NUMPY": "is a NumPy array, not a model; samples go after --data",
    b"<": "is HTML or XML, perhaps a failed download",
}


def load_model(source: ModelSource) -> Model:
    """Read and normalise a model. A ModelProto that is passed in is left as it was."""
    if isinstance(source, ModelProto):
        proto, folder, label = source, None, "the model"
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        proto, folder, label = _parse(path), path.absolute().parent, f"model {path}"
    else:
        raise InputError(f"the model must be a path or an onnx.ModelProto, not {type(source)}")
    try:
        _check_header(proto)
        model = _detach_weights(proto, folder)
        del proto
        normalise(model)
        infer_types(model)
        simplify_casts(model)
        _check_interface(model)
    except InputError as error:
        raise InputError(f"{label} {error}") from None
    return model


def _parse(path: Path) -> ModelProto:
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise InputError(f"model {path} is a folder or a device; name the .onnx file")
        with path.open("rb") as stream:
            head = stream.read(64)
        if not head:
            raise InputError(f"model {path} is empty")
        for signature, cause in _SIGNATURES.items():
            if head.startswith(signature):
                raise InputError(f"model {path} {cause}")
        if head[8:10] == b'{"':
            raise InputError(f"model {path} holds safetensors weights; export the model to ONNX")
        if head[4:6] == b'{"' or path.suffix in (".engine", ".plan", ".trt"):
            raise InputError(f"model {path} {_SIGNATURES[b'ftrt']}")
        if size > MOST_FILE_BYTES:
            raise InputError(f"model {path} is over ONNX's 2 GiB limit; save it with external data")
        return onnx.load_model_from_string(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"model {path} does not exist") from None
    except OSError as error:
        raise InputError(f"cannot read model {path}: {error.strerror}") from None
    except DecodeError:
        raise InputError(f"model {path} is truncated, or is not an ONNX file") from None


def _check_header(proto: ModelProto) -> None:
    if not proto.graph.output or not proto.opset_import:
        raise InputError("has no outputs or no opset: it is truncated, or is not an ONNX model")
    for entry in proto.opset_import:
        if entry.domain in ("", "ai.onnx") and entry.version < OLDEST_OPSET:
            raise InputError(
                f"uses opset {entry.version}, and the oldest supported is {OLDEST_OPSET}; "
                "upgrade it with onnx.version_converter"
            )


def _check_interface(model: Model) -> None:
    graph = model.proto.graph
    for value in (*graph.input, *graph.output):
        if not value.type.WhichOneof("value") and value.name in model.types:
            value.type.tensor_type.elem_type = model.types[value.name]
        if value.type.tensor_type.elem_type in (TensorProto.UNDEFINED, TensorProto.STRING):
            raise InputError(
                f"has the input or output {value.name!r}, which is not a tensor of numbers; "
                "a GPU engine cannot bind strings, sequences or maps"
            )


def _detach_weights(source: ModelProto, folder: Path | None) -> Model:
    """Copy the graph without its initializers, which may pass what protobuf can copy."""
    proto = ModelProto(
        **{field.name: value for field, value in source.ListFields() if field.name != "graph"},
        graph={
            field.name: value
            for field, value in source.graph.ListFields()
            if field.name != "initializer"
        },
    )
    for tensor in _nested_tensors(proto):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(_weight(tensor, folder).tensor(tensor.name))
    weights = {}
    for tensor in source.graph.initializer:
        if tensor.data_type == TensorProto.STRING:
            proto.graph.initializer.append(tensor)
        else:
            weights[tensor.name] = _weight(tensor, folder)
    return Model(proto, weights)


def _nested_tensors(proto: ModelProto) -> Iterator[TensorProto]:
    nodes = [node for function in proto.functions for node in function.node]
    roots = [proto.graph, *(inner for node in nodes for inner in subgraphs(node))]
    for graph in (inner for root in roots for inner in graphs(root)):
        yield from graph.initializer
        nodes += graph.node
    yield from (a.t for node in nodes for a in node.attribute if a.HasField("t"))


def _weight(tensor: TensorProto, folder: Path | None) -> Weight:
    try:
        whole = Weight(tensor.data_type, tuple(tensor.dims), b"")
        expected = whole.size * numpy_type(tensor.data_type).itemsize
        source: bytes | Extent
        if tensor.data_location == TensorProto.EXTERNAL:
            source = _extent(tensor, folder, expected)
        elif tensor.HasField("raw_data"):
            source = tensor.raw_data
        else:
            source = numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
    except (KeyError, ValueError, TypeError) as error:
        raise InputError(f"has a damaged weight {tensor.name!r}: {one_line(error)}") from None
    weight = Weight(whole.data_type, whole.shape, source)
    packed = expected == whole.size and weight.nbytes < expected and tensor.data_type > 20
    if weight.nbytes != expected and not packed:
        raise InputError(
            f"has a damaged weight {tensor.name!r}: shape {list(tensor.dims)} needs "
            f"{expected} bytes, and it has {weight.nbytes}"
        )
    return weight


def _extent(tensor: TensorProto, folder: Path | None, expected: int) -> Extent:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if folder is None:
        raise InputError(
            f"keeps its weights in {location!r}, and they are not loaded; pass the model's path"
        )
    relative = PureWindowsPath(location)  # reads both kinds of separator
    path = folder.joinpath(*relative.parts)
    if relative.anchor or not _inside(path, folder):
        raise InputError(f"has external data at {location!r}, which is outside its folder")
    try:
        size = path.stat().st_size
        with path.open("rb") as stream:
            pointer = stream.read(len(_LFS)) == _LFS
    except OSError as error:
        raise InputError(f"needs its external data file {path}: {error.strerror}") from None
    if pointer:
        raise InputError(f"has external data in {path}, a Git LFS pointer; run `git lfs pull`")
    offset = int(entries.get("offset", 0))
    length = int(entries.get("length", expected))
    if offset < 0 or offset + length > size:
        raise InputError(
            f"has truncated external data: {path} holds {size} bytes, "
            f"and weight {tensor.name!r} ends at {offset + length}"
        )
    return Extent(path, offset, length)


def _inside(path: Path, folder: Path) -> bool:
    """Links may not lead out either, but for a Hugging Face cache's links to its own blobs."""
    if not Path(os.path.normpath(path)).is_relative_to(os.path.normpath(folder)):
        return False
    homes = [folder, *(p.parent / "blobs" for p in folder.parents if p.name == "snapshots")]
    return any(path.resolve().is_relative_to(home.resolve()) for home in homes)
