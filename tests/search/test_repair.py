"""What the search does about a runtime that miscompiles. The faults are injected."""

import errno
import math

import nets
import pytest
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from miscompiling import Miscompiler, precision_of
from requesting import explain

import autotune
from autotune.search.repair import Untested, fewest


@pytest.fixture
def tune(tmp_path):
    def run(max_err=0.05, wrong=None, unstable=None, **arguments):
        rig = Miscompiler(tmp_path / "diary", wrong=wrong, unstable=unstable)
        model = nets.mlp([32] * 7)
        return autotune.tune(
            model, max_err, data=nets.samples_for(model, 2), backend=rig, **arguments
        )

    return run


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sets(st.integers(0, 255), min_size=1, max_size=4))
def test_bisection_finds_exactly_the_culprits_in_few_tests(culprits):
    tests = []

    def enough(subset):
        tests.append(subset)
        return culprits <= set(subset)

    assert fewest(range(256), enough) == sorted(culprits)
    assert len(tests) <= 2 * len(culprits) * (math.log2(256 / len(culprits)) + 1) + 1


def test_bisection_that_runs_out_of_builds_keeps_the_smallest_cure_seen():
    def enough(subset):
        if len(subset) < 16:
            raise Untested
        return 3 in subset

    assert fewest(range(64), enough) == list(range(16))


def test_a_fusion_that_is_wrong_in_every_precision_gets_one_barrier(tune):
    result = tune(wrong=lambda built: not built.has_barrier_after("matmul3"))
    assert result.policy.barriers == ("matmul3_out",)
    assert result.policy.default == "fp16"
    assert not any("runtime" in warning for warning in result.warnings)
    bindings = result.to_dict()["engine"]["bindings"]
    assert [binding["role"] for binding in bindings].count("barrier") == 1


def test_a_fault_that_no_barrier_cures_raises_only_its_region(tune):
    policy = tune(wrong=lambda built: built.is_fp16("matmul3")).policy
    raised = [i for i in range(6) if precision_of(policy, f"matmul{i}", "MatMul") != "fp16"]
    assert (raised, policy.barriers) == ([3], ())


def test_without_barriers_a_wrong_fusion_is_cured_by_precision(tune):
    policy = tune(
        wrong=lambda built: built.is_fp16("matmul1") and not built.has_barrier_after("matmul1"),
        barriers=False,
    ).policy
    raised = [i for i in range(6) if precision_of(policy, f"matmul{i}", "MatMul") != "fp16"]
    assert (raised, policy.barriers) == ([1], ())


def test_a_miscompiled_form_is_dropped_for_the_rest_of_the_run(tune):
    result = tune(
        max_err=2e-4,
        wrong=lambda built: any("joined" in name for name in built.nodes),
        precisions="fp16,fp32,compensated_concat",
    )
    assert "MatMul in compensated_concat is miscompiled on this runtime" in result.warnings
    history = result.to_dict()["history"]
    assert sum("compensated_concat" in trial["precisions"] for trial in history) == 1


def test_a_form_that_is_miscompiled_in_attention_stays_open_to_other_products(tmp_path):
    case = zoo.transformer()
    nodes = case.model.graph.node
    weights = {weight.name for weight in case.model.graph.initializer}
    attention = [n.name for n in nodes if n.op_type == "MatMul" and n.input[1] not in weights]

    def splits_attention(built):
        return any("joined" in name for layer in attention for name in built.nodes[layer].input)

    rig = Miscompiler(tmp_path / "diary", wrong=splits_attention)
    options = {"data": case.samples(2, 0), "precisions": "fp16,fp32,compensated_concat"}
    result = autotune.tune(case.model, 5e-3, trials=12, backend=rig, **options)
    dropped = [warning for warning in result.warnings if "miscompiled" in warning]
    assert dropped == ["attention in compensated_concat is miscompiled on this runtime"]


def test_no_engine_is_written_with_a_choice_that_was_unstable_in_another(tune):
    """Only the all-fp32 engine shows the fault, as a rare one would."""
    with pytest.raises(autotune.BudgetNotMet) as miss:
        tune(
            max_err=1e-5,
            unstable=lambda built: not any(built.is_fp16(f"matmul{i}") for i in range(6)),
            precisions="fp16,fp32",
        )
    history = miss.value.result.to_dict()["history"]
    assert {t["status"] for t in history if t["label"].startswith("fp32")} == {"unstable"}
    assert any("MatMul in fp32 gives different answers" in w for w in miss.value.result.warnings)


def test_an_unstable_mix_does_not_condemn_choices_that_are_stable_throughout(tune):
    def unevenly_fp16(built):
        return len({built.is_fp16(f"matmul{i}") for i in range(6)}) > 1

    result = tune(max_err=3e-4, unstable=unevenly_fp16, precisions="fp16,fp32", trials=8)
    statuses = [trial["status"] for trial in result.to_dict()["history"]]
    assert "unstable" in statuses
    assert result.policy.default == "fp32"
    assert not any("different answers" in warning for warning in result.warnings)
    assert result.to_dict()["runs"] == {"plain": 2000, "replays": 2000}


def test_two_choices_that_are_unstable_together_are_soon_kept_apart(tune):
    def unevenly_fp16(built):
        return len({built.is_fp16(f"matmul{i}") for i in range(6)}) > 1

    result = tune(max_err=2.5e-4, unstable=unevenly_fp16, precisions="fp16,fp32", margin=0)
    assert [trial["status"] for trial in result.to_dict()["history"]].count("unstable") == 2


def test_a_fault_in_every_block_gets_barriers_of_one_kind_within_few_builds(tune):
    def fused(built):
        return not all(built.has_barrier_after(f"matmul{i}") for i in range(6))

    result = tune(wrong=fused, trials=10, precisions="fp16,fp32")
    assert result.policy.barriers == tuple(f"matmul{i}_out" for i in range(6))


def test_a_fault_is_not_bisected_where_far_more_accurate_candidates_miss_too(tune):
    with pytest.raises(autotune.BudgetNotMet) as miss:
        tune(max_err=1e-12, wrong=lambda built: built.is_fp16("matmul3"), precisions="fp16,fp32")
    labels = {trial["label"] for trial in miss.value.result.to_dict()["history"]}
    assert "fp16" in labels and not labels & {"barriers", "raised region"}


def test_explain_does_not_take_a_full_disk_for_a_failed_cure(tmp_path):
    def wrong(built):
        if len(built.outputs) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return True

    rig = Miscompiler(tmp_path / "diary", wrong=wrong)
    model = nets.mlp([32] * 3)
    with pytest.raises(autotune.BackendError, match="No space left"):
        explain(model, data=nets.samples_for(model, 2), backend=rig)


@pytest.mark.parametrize("widens", [False, True])
def test_explain_blames_no_rounding_that_the_engine_does_not_do(tmp_path, widens):
    model = nets.mlp()
    rig = Miscompiler(tmp_path / "diary", widens=model.SerializeToString() if widens else None)
    found = explain(model, data=nets.samples_for(model, 2), backend=rig)
    assert any("chose wider kernels" in warning for warning in found.warnings) == widens
    assert bool(found.layers) != widens
