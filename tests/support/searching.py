"""A search's parts, put together as `tune` does, on the stand-in runtime."""

from contextlib import closing, contextmanager

import faulty
import nets
from requesting import prepare

from autotune.evaluate.session import Session
from autotune.ir.load import load_model
from autotune.precision.constraints import Constraints
from autotune.runtimes.base import RuntimeSettings
from autotune.search.storage.records import Conditions
from autotune.search.study import Study
from autotune.search.survey import make_setup
from autotune.spec.budget import Budget


@contextmanager
def started(folder, model, max_err):
    """A session with one worker, and its problem. No sample is held out."""
    data, budget = nets.samples_for(model, 2), Budget.parse(max_err)
    problem = prepare(model, load_model(model), budget, data=data, reference=None, profile={})
    with Session(faulty.Rig(folder / "diary"), RuntimeSettings()) as session:
        session.take(problem)
        yield session, problem


@contextmanager
def opened(folder, model, max_err, **constraints):
    """A session, a set-up and a study. With the same arguments, the study is the same."""
    with (
        started(folder, model, max_err) as (session, problem),
        closing(Study(folder / "study.journal", "test", {}, problem.checks, Conditions())) as study,
    ):
        yield session, make_setup(session, study, Constraints({}, **constraints)), study
