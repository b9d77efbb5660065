import shlex

import onnxruntime
import pytest
import summaries

from autotune.policy import Options
from autotune.report.commands import onnxruntime_snippet, trtexec_command

START = ["trtexec", "--onnx=model.onnx", "--saveEngine=rebuilt.engine"]
RTX = summaries.environment("TensorRT-RTX", "1.6.1")


def arguments(**changes):
    return shlex.split(trtexec_command(summaries.tuned(**changes)))


def test_tensorrt_10_is_told_to_keep_the_types():
    assert arguments(options=Options()) == [*START, "--stronglyTyped", "--noTF32"]


def test_tensorrt_11_gets_its_level_route_and_plugins():
    assert arguments(
        environment=summaries.environment(version="11.1.0"),
        options=Options(tf32=True, optimization_level=0, build_route="-a=off -b=on"),
        plugins=("my lib.so",),
    ) == [
        *START,
        "--builderOptimizationLevel=0",
        "--setBuildRoute=-a=off -b=on",
        "--staticPlugins=my lib.so",
    ]


def test_the_quotes_round_a_name_with_a_colon_get_past_the_shell():
    options = summaries.profile({"in:0": ((1, 8), (2, 8), (4, 8)), "k": ((), (), ())})
    assert arguments(options=options)[-3:] == [
        "--minShapes='in:0':1x8,k:scalar",
        "--optShapes='in:0':2x8,k:scalar",
        "--maxShapes='in:0':4x8,k:scalar",
    ]


def test_rtx_has_its_own_tool():
    assert trtexec_command(summaries.tuned(environment=RTX)) == (
        "tensorrt_rtx --onnx=model.onnx --saveEngine=rebuilt.engine --useGpu "
        "--specializeStrategyDS=eager --minShapes=x:1x64 --optShapes=x:8x64 --maxShapes=x:32x64"
    )


def test_a_tf32_override_is_repeated():
    environment = summaries.environment().model_copy(update={"tf32_override": "0"})
    assert arguments(environment=environment)[:2] == ["NVIDIA_TF32_OVERRIDE=0", "trtexec"]


@pytest.mark.parametrize(
    "summary",
    [
        summaries.simulated(),
        summaries.on_onnxruntime(),
        summaries.missed(),
        summaries.verified(),
        summaries.tuned(options=summaries.profile({"a,b": ((1,), (1,), (2,))})),
        summaries.tuned(environment=RTX, plugins=("a.so",)),
    ],
)
def test_there_is_no_command_for_what_the_tool_cannot_repeat(summary):
    assert trtexec_command(summary) is None


class Session:
    """Stands in for a session on a GPU, or for one that fell back to the CPU."""

    provider = "CUDAExecutionProvider"

    def __init__(self, path, options, providers):
        self.asked = path, options.graph_optimization_level.name, providers

    def get_providers(self):
        return [self.provider]


@pytest.mark.parametrize(
    ("options", "level", "flag"),
    [
        (Options(), "ORT_ENABLE_ALL", "0"),
        (Options(fusions="basic"), "ORT_ENABLE_BASIC", "0"),
        (Options(fusions="none", tf32=True, layout="nhwc"), "ORT_DISABLE_ALL", "1"),
    ],
)
def test_the_snippet_sets_the_options_and_notices_a_fallback(options, level, flag, monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    snippet, names = onnxruntime_snippet(summaries.on_onnxruntime(options=options)), {}
    exec(snippet, names)
    providers = [("CUDAExecutionProvider", {"use_tf32": flag, "prefer_nhwc": flag})]
    assert names["session"].asked == ("model.onnx", level, providers)
    monkeypatch.setattr(Session, "provider", "CPUExecutionProvider")
    with pytest.raises(RuntimeError, match="fell back"):
        exec(snippet, {})
