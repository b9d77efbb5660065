"""Run an engine with only TensorRT and CUDA: python run_engine.py ENGINE INPUTS.npz OUTPUTS.npz"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import tensorrt as trt
from cuda.bindings import runtime as cuda


def checked(returned: tuple[Any, ...]) -> Any:
    if returned[0] != cuda.cudaError_t.cudaSuccess:
        raise RuntimeError(f"CUDA failed: {returned[0]!r}")
    return returned[-1]


def numpy_type(dtype: Any) -> str:
    """TensorRT 8's own `nptype` fails with NumPy 1.24 to 1.26."""
    return str({"FLOAT": "float32", "HALF": "float16"}.get(dtype.name, dtype.name.lower()))


def run(engine: Any, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A server would keep the context, the stream and the buffers between calls."""
    context = engine.create_execution_context()
    context.nvtx_verbosity = trt.ProfilingVerbosity.NONE
    names = [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)]
    types = {name: numpy_type(engine.get_tensor_dtype(name)) for name in names}
    given = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
    arrays = {name: np.asarray(inputs[name], types[name], order="C") for name in given}
    for name, array in arrays.items():
        if not context.set_input_shape(name, array.shape):
            raise ValueError(f"the engine does not take the shape {array.shape} for {name}")
    # Barriers are outputs too, and need buffers like the others.
    outputs = {
        name: np.empty(tuple(context.get_tensor_shape(name)), types[name])
        for name in names
        if name not in given
    }

    kind, buffers = cuda.cudaMemcpyKind.cudaMemcpyDefault, {}
    stream = checked(cuda.cudaStreamCreate())
    for name, array in (arrays | outputs).items():
        buffers[name] = checked(cuda.cudaMalloc(max(array.nbytes, 1)))
        context.set_tensor_address(name, buffers[name])
    for name, array in arrays.items():
        checked(cuda.cudaMemcpyAsync(buffers[name], array.ctypes.data, array.nbytes, kind, stream))
    if not context.execute_async_v3(int(stream)):
        raise RuntimeError("TensorRT could not run the engine")
    for name, array in outputs.items():
        checked(cuda.cudaMemcpyAsync(array.ctypes.data, buffers[name], array.nbytes, kind, stream))
    checked(cuda.cudaStreamSynchronize(stream))
    for buffer in buffers.values():
        checked(cuda.cudaFree(buffer))
    checked(cuda.cudaStreamDestroy(stream))
    return outputs


if __name__ == "__main__":
    path, source, target = sys.argv[1:]
    runtime = trt.Runtime(trt.Logger())
    engine = runtime.deserialize_cuda_engine(Path(path).read_bytes())
    if engine is None:
        sys.exit(f"{path} does not load with this GPU and this version of TensorRT")
    np.savez(target, **run(engine, dict(np.load(source))))
