"""Setting a search up: probing the model, unless the study has done so, and making the space."""

from __future__ import annotations

from autotune.measure.problem import Problem
from autotune.measure.session import Session
from autotune.policy import Options, Policy, digest
from autotune.precision.constraints import Constraints
from autotune.search.setting import Setting
from autotune.search.space import Space, first_groups
from autotune.search.study import Study
from autotune.sensitivity.probes import probe_groups
from autotune.sensitivity.result import Sensitivity

_PROBE_SHARE = 0.3  # of --timeout


def make_setting(
    session: Session,
    problem: Problem,
    study: Study,
    constraints: Constraints,
    margin: float | None = None,
    saved: Policy | None = None,
) -> Setting:
    groups = first_groups(problem.layers, constraints)
    key = f"sensitivity:{digest(groups)}"
    if (kept := study.recall(key)) is not None:
        found = Sensitivity.model_validate(kept)
    else:
        enough = session.seconds + _PROBE_SHARE * session.seconds_left
        found, complete = probe_groups(
            session, problem, groups, lambda: session.interrupted or session.seconds > enough
        )
        if complete:
            study.keep(key, found.model_dump(mode="json"))
    weakly_typed = saved.options.weakly_typed if saved else None
    base = Options(profile=problem.profile, weakly_typed=weakly_typed)
    space = Space(problem.layers, groups, constraints, session.description.capabilities, base)
    return Setting(problem, space, found, margin, saved)
