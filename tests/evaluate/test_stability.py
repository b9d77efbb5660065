"""Which differences between an engine's runs make it unstable. They are injected."""

import itertools
from types import SimpleNamespace

import nets
import numpy as np
import pytest
from requesting import prepare

from autotune.evaluate.engines.repeated_runs import Examination
from autotune.ir.load import load_model
from autotune.spec.budget import Budget

MODEL = nets.net("g (float[64] x) => (float[64] y) { y = Relu(x) }")
ERROR = 1e-3


def findings(extra_error):
    """Return what 200 runs of each kind show. `extra_error` is a function of the run's number."""
    data, turns = nets.samples_for(MODEL, 3), itertools.count()
    budget = Budget.parse(10 * ERROR)
    problem = prepare(MODEL, load_model(MODEL), budget, data=data, reference=None, profile={})

    def run(inputs):
        error = ERROR * (1 + extra_error(next(turns)))
        return {"y": np.maximum(inputs["x"], 0) + np.float32(error)}

    examination = Examination(problem)
    examination.repeat(SimpleNamespace(run=run, replay=run), range(3), 200, seconds=600)
    return examination.findings()


@pytest.mark.parametrize("odd_runs", [{100}, {350}, {50, 51, 150}])
def test_a_rare_glitch_within_the_budget_is_unstable(odd_runs):
    found = findings(lambda turn: turn in odd_runs)
    assert "moves by 0.001" in found.unstable
    assert "nearly all runs give the same bits" in found.unstable


@pytest.mark.parametrize(
    "extra_error",
    [
        lambda turn: 0,
        lambda turn: np.random.default_rng(turn).random(),
        lambda turn: np.random.default_rng(turn).integers(2),
        lambda turn: turn < 10,
        lambda turn: turn >= 200,
        lambda turn: 0.1 * (turn == 100),
    ],
    ids=["exact", "noisy", "two orders", "warming up", "other in replays", "a last bit"],
)
def test_what_rounding_explains_is_stable(extra_error):
    found = findings(extra_error)
    assert (found.unstable, found.runs) == (None, {"plain": 200, "replays": 200})


def test_a_large_change_is_unstable_however_common():
    assert "moves by 0.005" in findings(lambda turn: 5 * (turn % 2)).unstable
