"""Asking Optuna for the next trial, with autotune's own sampler or with the caller's."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler

from autotune.search.assessment import Assessment
from autotune.search.history import Origin, Proposal
from autotune.search.parameters import Parameters, parameters_of, suggest_policy
from autotune.search.proposals import awaits_saved_policy, propose, propose_stock
from autotune.search.state import SearchState
from autotune.spec.caller import option
from autotune.spec.errors import InputError

MOST_REPEATS = 50
"""A sampler that gives this many known policies in a row is taken to have converged."""

_BY_NAME = {"tpe": TPESampler, "random": RandomSampler}


def sampler_from(asked: BaseSampler | str | None, seed: int) -> BaseSampler | None:
    """Return the sampler that the caller gave or named. None stands for the default one."""
    if asked is None or isinstance(asked, BaseSampler):
        return asked
    if not isinstance(asked, str) or asked.lower() not in _BY_NAME:
        raise InputError(
            f"{option('sampler')} takes {' or '.join(_BY_NAME)}, or in Python an instance of an "
            f"Optuna sampler, not {asked!r}"
        )
    sampler: BaseSampler = _BY_NAME[asked.lower()](seed=seed)
    return sampler


class PolicySampler(BaseSampler):
    """The default sampler, which samples all of a trial's parameters together.

    They are those of the next proposal: see `proposals.py` for the order.
    """

    def __init__(self, state: SearchState, seed: int) -> None:
        self._state, self._seed = state, seed
        self._memo: tuple[Assessment, set[str], Proposal | None] | None = None

    def proposal(self) -> Proposal | None:
        """Return what would be sampled next, or None while nothing is worth a build."""
        assessment, pending = self._state.assessment, self._state.pending
        if self._memo is None or self._memo[0] is not assessment or self._memo[1] != pending.keys():
            self._memo = assessment, set(pending), propose(assessment, pending, self._seed)
        return self._memo[2]

    def infer_relative_search_space(self, *_: Any, **__: Any) -> dict[str, BaseDistribution]:
        return dict(self._parameters().distributions)

    def sample_relative(self, *_: Any, **__: Any) -> dict[str, Any]:
        return self._parameters().values

    def sample_independent(self, *_: Any, **__: Any) -> Any:
        raise ValueError("that is not a parameter of the proposed policy")

    def _parameters(self) -> Parameters:
        proposal = self.proposal()
        assert proposal is not None
        return parameters_of(self._state.setup.space, proposal.policy)


class TrialSource:
    """Starts the study's trials. A `sampler` replaces the default one, after the stock builds."""

    def __init__(self, state: SearchState, sampler: BaseSampler | None, seed: int) -> None:
        self._state = state
        self._sampler = sampler or PolicySampler(state, seed)
        self._repeats = 0

    def template(self) -> Proposal | None:
        """Return the next seed, or what the next sampled trial has besides its parameters.

        None means that no trial is to start for the time being.
        """
        state, space = self._state, self._state.setup.space
        if isinstance(self._sampler, PolicySampler):
            return self._sampler.proposal() if self._repeats < MOST_REPEATS else None
        if awaits_saved_policy(state.assessment, state.pending):
            return None
        if seed := propose_stock(state.assessment, state.pending):
            return seed
        if self._repeats >= MOST_REPEATS or state.study.sampler_has_stopped:
            return None
        return Proposal(space.policy(space.uniform("fp32", "fp32")), Origin.SAMPLED)

    def ask(self, template: Proposal) -> Proposal | None:
        """Start a trial and return what it must build, or None if that is built or being built.

        A seed, a saved policy or a leaner form is enqueued whole, since it may lie outside the
        parameters. Any other policy comes from the parameters that the sampler suggests.
        """
        study, space = self._state.study, self._state.setup.space
        if template.origin in (Origin.SEED, Origin.SAVED_POLICY, Origin.LEANER_FORM):
            is_new = study.enqueue(template.policy, parameters_of(space, template.policy))
            return template if is_new else None
        policy = study.ask(self._sampler, partial(suggest_policy, space, template.policy))
        self._repeats = 0 if policy else self._repeats + 1
        return replace(template, policy=policy) if policy else None
