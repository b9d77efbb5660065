"""All that a search concludes follows from its set-up and its history."""

import nets
import pytest
from searching import opened

from autotune.search.assessment import Assessment
from autotune.search.finalists import finalists
from autotune.search.history import History, Origin, Rejected
from autotune.search.loop import Controls, Search
from autotune.search.proposals import propose

MODEL = nets.mlp([32] * 6)
LIMIT = 3e-4
SEED = 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("assessment")


@pytest.fixture(scope="module")
def final(folder):
    with opened(folder, MODEL, LIMIT) as parts:
        return Search(*parts, Controls(limit=lambda _: 10, seed=SEED)).run().final


@pytest.fixture(scope="module")
def stored(folder, final):
    """The set-up and the trials, as another process would read them."""
    with opened(folder, MODEL, LIMIT) as (_, setup, study):
        return setup, tuple(study.trials())


def conclusions(assessment):
    return (
        assessment.best and assessment.best.trial.key,
        assessment.allowed.tolist(),
        propose(assessment, {}, SEED),
    )


def test_the_same_history_gives_the_same_conclusions_whatever_was_asked_before(final):
    fresh = Assessment(final.setup, History(final.history.entries))
    propose(fresh, {}, SEED + 1)
    assert final.best is not None
    assert conclusions(fresh) == conclusions(final) == conclusions(fresh)


def test_a_stored_study_gives_the_same_conclusions_at_every_step(final, stored):
    setup, trials = stored
    live = tuple(final.history.trials.values())
    assert len(trials) == len(live)
    for count in range(len(live) + 1):
        rebuilt = Assessment(setup, History(trials[:count]))
        assert conclusions(rebuilt) == conclusions(Assessment(final.setup, History(live[:count])))


def test_a_stored_study_replays_the_search(stored):
    setup, trials = stored
    assert sum(trial.origin is Origin.SAMPLED for trial in trials) >= 2
    for count, trial in enumerate(trials):
        proposal = propose(Assessment(setup, History(trials[:count])), {}, SEED)
        assert (proposal.policy, proposal.origin) == (trial.policy, trial.origin)


def test_builds_count_as_fruitless_from_the_last_clear_gain_until_a_rejection(final):
    seeds = [t for t in final.history.trials.values() if t.origin is Origin.SEED]
    assessment = Assessment(final.setup, History(tuple(seeds)))
    first, second = (
        trial.model_copy(update={"cost": 99.0})
        for trial in list(final.history.trials.values())[len(seeds) :][:2]
    )
    later = assessment.history.plus(first, second)
    assert assessment.fruitless == 0
    assert Assessment(final.setup, later).fruitless == 2
    tied = assessment.best.trial.model_copy(
        update={"policy": second.policy, "number": second.number}
    )
    tied = tied.model_copy(update={"origin": Origin.SAMPLED, "cost": 0.99 * tied.cost})
    assert Assessment(final.setup, assessment.history.plus(first, tied)).fruitless == 2
    assert Assessment(final.setup, later.plus(Rejected(first))).fruitless == 0


def test_the_fastest_is_a_finalist_though_a_slow_baseline_made_all_the_others_look_faster(final):
    fastest = final.best.trial
    others = (trial for trial in final.history.trials.values() if trial.key != fastest.key)
    slower = {"latency_ms": 1.2 * fastest.latency_ms, "cost": 0.6 * fastest.cost}
    assessment = Assessment(
        final.setup, History((fastest, *(trial.model_copy(update=slower) for trial in others)))
    )
    assert assessment.best.trial.key != fastest.key
    assert fastest.key in [finalist.trial.key for finalist in finalists(assessment)]
