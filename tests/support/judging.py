"""Judging readings as a run does."""

from autotune import Policy
from autotune.measure.examine import Findings
from autotune.measure.measurement import Measurement


def budget_used(checks, readings):
    found = Measurement(policy=Policy.uniform("fp32"))
    return found.with_findings(Findings(readings)).used(checks)
