"""The stated bound is true of the population, however the data is sorted or the run is resumed."""

from types import SimpleNamespace

import nets
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import autotune
from autotune.evaluate.holdout import seen_samples
from autotune.evaluate.holdout.bound import chance_left, share_of_overflow, upper_bound
from autotune.evaluate.holdout.split import held_out
from autotune.evaluate.problem import sample_key
from autotune.spec.policy import Exposure, Rejection

EXPERTS, WIDTH, LARGE, LIMIT = 48, 32, 8000, 0.5


def experts():
    """Each expert multiplies a part of the input, and overflows fp16 if that part is large."""
    numbers = range(EXPERTS)
    lines = [f"{','.join(f'x{k}' for k in numbers)} = Split<axis=1>(x)"]
    lines += [f"a{k} = MatMul(x{k}, w{k}) t{k} = Softsign(a{k})" for k in numbers]
    lines += [f"y = Concat<axis=1>({','.join(f't{k}' for k in numbers)})"]
    shape = f"float[1,{EXPERTS},{WIDTH}]"
    rng = np.random.default_rng(0)
    weights = {f"w{k}": rng.random((WIDTH, WIDTH), np.float32) for k in numbers}
    return nets.net(f"g ({shape} x) => ({shape} y) {{ {' '.join(lines)} }}", **weights)


MODEL = experts()


def draw(rng, count, hard_share, is_sorted):
    """Each sample, with the chance `hard_share`, makes one expert overflow."""
    values = rng.standard_normal((count, 1, EXPERTS, WIDTH)).astype(np.float32)
    is_hard = rng.random(count) < hard_share
    values[is_hard, 0, rng.integers(EXPERTS, size=is_hard.sum())] += LARGE
    order = np.argsort(~is_hard, kind="stable") if is_sorted else range(count)
    return [{"x": values[index]} for index in order]


def share_of_experts_that_overflow(policy):
    large = {"x": np.full((1, EXPERTS, WIDTH), LARGE, np.float32)}
    with np.errstate(all="ignore"):
        (outputs,) = ReferenceEvaluator(autotune.apply(MODEL, policy)).run(None, large)
    return np.mean(~(abs(outputs - 1) <= LIMIT).all(axis=(0, 2)))


@pytest.mark.slow
@pytest.mark.parametrize(("hard_share", "is_sorted"), [(0.05, False), (0.7, True)])
def test_a_real_search_states_a_true_bound_and_the_same_from_its_policy(hard_share, is_sorted):
    data = draw(np.random.default_rng(1), 64, hard_share, is_sorted)
    given = {"backend": "simulate", "precisions": "fp16,fp32", "trials": 5}
    first = autotune.tune(MODEL, LIMIT, data=data, **given)
    moved = autotune.tune(MODEL, from_policy=first.policy, data=data[::-1], **given)
    unseen = first.to_dict()["unseen"]
    assert unseen["rejected"] and moved.to_dict()["unseen"] == unseen
    assert hard_share * share_of_experts_that_overflow(first.policy) <= unseen["bound"]


def modelled_search(samples, protected, inherited):
    """Return the bound, experts and exposure of a search that protects no expert it need not.

    A sample is the number of the expert that it overflows, or -1, and a value that sets it apart.
    """
    held, distinct = held_out(samples)
    problem = SimpleNamespace(
        samples=samples,
        given=range(len(samples)),
        unseen=held,
        sample_keys=dict(enumerate(map(sample_key, samples))),
        data=SimpleNamespace(kind="real"),
    )
    needs = [sample["x"][0] for sample in samples]
    protected = protected | {need for index, need in enumerate(needs) if index not in held}
    exposures = [inherited]
    if read := {needs[index]: index for index in held if needs[index] not in protected}:
        keys = tuple(problem.sample_keys[index] for index in read.values())
        share = share_of_overflow(len(read), distinct)
        rejection = Rejection(policy=str(len(protected)), asked="", share=share, overflowing=keys)
        exposures.append(Exposure(searched="", rejections=(rejection,)))
    known = seen_samples.merged(exposures)
    chance = chance_left(rejection.share for rejection in known.rejections)
    bound = upper_bound(0, len(seen_samples.still_unseen(problem, known)), chance)
    return (
        bound,
        protected | set(read),
        seen_samples.merged([known, seen_samples.of_search(problem)]),
    )


def bounds_and_shares(rng, hard_share, is_sorted):
    """Yield the bound and the true share of a first run, and of those that go on from it."""
    count, expert_count = rng.integers(40, 160), rng.integers(20, 400)
    needs = np.where(rng.random(count) < hard_share, rng.integers(expert_count, size=count), -1)
    samples = [{"x": np.array([n, rng.random()])} for n in (sorted(needs) if is_sorted else needs)]
    protected, known = {-1}, Exposure(searched="")
    for data in (samples, samples[::-1], samples[::2]):
        bound, protected, known = modelled_search(data, protected, known)
        yield bound, hard_share * (1 - (len(protected) - 1) / expert_count)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("hard_share", [0.03, 0.15, 0.7])
def test_the_bound_holds_in_95_percent_of_modelled_searches_and_their_resumed_runs(
    hard_share, is_sorted
):
    rng = np.random.default_rng(0)
    runs = np.array([[*bounds_and_shares(rng, hard_share, is_sorted)] for _ in range(100)])
    bounds, shares = runs[..., 0], runs[..., 1]
    assert (np.mean(shares <= bounds, axis=0) >= 0.95).all()
    assert np.median(shares) > 0 and np.median(bounds[:, 0]) < 0.99
