"""How to repeat a build with the runtime's own tools."""

from __future__ import annotations

from autotune.policy import Options, ort_cuda_options, ort_graph_level
from autotune.report.wording import shell_word
from autotune.summary import Summary

RTX = "TensorRT-RTX"


def trtexec_command(summary: Summary) -> str | None:
    """The shell command that builds model.onnx with the same options, into rebuilt.engine.

    None if this run made no TensorRT engine, or if the tool cannot express its options.
    """
    if summary.backend != "tensorrt" or summary.command == "verify" or not summary.met:
        return None
    options, environment = summary.options, summary.environment
    # The tools split their lists at commas and quotes, and have no way to escape either.
    if any(mark in name for name in options.profile for mark in ",'"):
        return None
    flags = ["--onnx=model.onnx", "--saveEngine=rebuilt.engine"]
    if environment.runtime == RTX:
        if summary.plugins or options.build_route:
            return None
        # RTX is always strongly typed, and turning TF32 off has no effect on it.
        tool = "tensorrt_rtx"
        flags += ["--useGpu"] + ["--specializeStrategyDS=eager"] * bool(options.profile)
    else:
        tool = "trtexec"
        if environment.version.startswith("10."):
            flags.append("--stronglyTyped")
        if not options.tf32:
            flags.append("--noTF32")
    flags += _shape_flags(options)
    if options.optimization_level is not None:
        flags.append(f"--builderOptimizationLevel={options.optimization_level}")
    if options.build_route:
        flags.append(f"--setBuildRoute={options.build_route}")
    flags += [f"--staticPlugins={library}" for library in summary.plugins]
    if environment.tf32_override is not None:
        tool = f"NVIDIA_TF32_OVERRIDE={shell_word(environment.tf32_override)} {tool}"
    return " ".join([tool, *map(shell_word, flags)])


def onnxruntime_snippet(summary: Summary) -> str:
    """Python code that opens model.onnx on the CUDA provider with the policy's options."""
    level = ort_graph_level(summary.options)
    lines = [
        "import onnxruntime as ort",
        "",
        "options = ort.SessionOptions()",
        f"options.graph_optimization_level = ort.GraphOptimizationLevel.{level}",
        *(f"options.register_custom_ops_library({library!r})" for library in summary.plugins),
        f"cuda = {ort_cuda_options(summary.options)!r}".replace("'", '"'),
        "session = ort.InferenceSession(",
        '    "model.onnx", options, providers=[("CUDAExecutionProvider", cuda)]',
        ")",
        'if "CUDAExecutionProvider" not in session.get_providers():',
        '    raise RuntimeError("ONNX Runtime fell back to the CPU")',
    ]
    return "\n".join(lines) + "\n"


def _shape_flags(options: Options) -> list[str]:
    def entry(name: str, shape: tuple[int, ...]) -> str:
        quoted = f"'{name}'" if ":" in name else name
        return f"{quoted}:{'x'.join(map(str, shape)) or 'scalar'}"

    return [
        f"--{bound}Shapes="
        + ",".join(entry(name, getattr(shapes, bound)) for name, shapes in options.profile.items())
        for bound in ("min", "opt", "max")
        if options.profile
    ]
