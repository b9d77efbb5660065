"""Judging readings as a run does."""

from autotune import Policy
from autotune.measure.examine import Findings
from autotune.search.records import Record


def budget_used(checks, readings):
    record = Record(label="given", policy=Policy.uniform("fp32"))
    return record.with_findings(Findings(readings)).used(checks)
