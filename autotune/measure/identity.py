"""Everything that a measurement depends on besides its policy."""

from __future__ import annotations

import hashlib

import numpy as np

from autotune.budget import Check
from autotune.compare import compare
from autotune.data import format_profile
from autotune.files import sha256_of
from autotune.graph.draws import random_nodes
from autotune.graph.selections import Rule
from autotune.measure.problem import Problem
from autotune.measure.session import Session
from autotune.metrics import CUSTOM
from autotune.policy import digest
from autotune.tensors import Tensors

ARITHMETIC_VERSION = "1"
"""Raise it whenever a policy's graph, or the way in which it is measured, changes."""


def study_identity(session: Session, problem: Problem) -> dict[str, str]:
    model, where = problem.layers.model, session.description.environment
    graph = hashlib.sha256(model.proto.graph.SerializeToString(deterministic=True)).hexdigest()
    shapes = [(weight.data_type, weight.shape) for weight in model.weights.values()]
    return {
        "model": digest([graph, model.opsets, shapes, model.weights_digest]),
        "data set": problem.data_digest(),
        "shape profile": format_profile(problem.profile) or "static",
        "error measure": _measure(problem),
        "GPU type": where.gpu or "none",
        "runtime version": f"{where.backend} on {where.runtime} {where.version}",
        "NVIDIA_TF32_OVERRIDE": where.tf32_override or "unset",
        "set of plugins": digest([sha256_of(path) for path in session.settings.plugins]),
        "method of measuring": _method(problem),
    }


def _method(problem: Problem) -> str:
    """Rules that concern few models set only those apart."""
    layers = problem.layers
    names = layers.exact | layers.unfused | {node.name for node in random_nodes(layers.model)}
    return f"{ARITHMETIC_VERSION} {digest(sorted(names))[:8]}" if names else ARITHMETIC_VERSION


def _measure(problem: Problem) -> str:
    """A limit is no part of a measurement, except where it decides what counts as a tie."""
    budget = problem.budget
    parts: list[object] = [check.label for check in problem.checks]
    if any(budget.tie_tol or each.rule is not Rule.THRESHOLD for each in problem.selections):
        parts += [budget.tie_tol, [check.limit for check in problem.checks]]
    if budget.metric.name == CUSTOM:
        parts += [getattr(budget.metric.function, "__qualname__", ""), _behaviour(problem)]
    return f"{budget.metric.name} {digest(parts)[:8]}"


def _behaviour(problem: Problem) -> list[float]:
    """A function cannot be compared with last time's, but its answers can."""
    rng = np.random.default_rng(0)
    floats = [Check(c.output, c.output, 0) for c in problem.checks if not c.exact]
    truth: Tensors = {c.output: rng.random(problem.expected[0][c.output].shape) for c in floats}
    answers = []
    for size in (1e-5, 1e-3, 1e-1):
        found = {name: a + size * rng.random(a.shape) for name, a in truth.items()}
        readings = compare(floats, problem.budget.metric, found, truth)
        answers += [float(f"{reading.error:.6g}") for reading in readings.values()]
    return answers
