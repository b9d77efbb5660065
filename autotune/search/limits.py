"""How many builds a search may spend."""

from __future__ import annotations

from dataclasses import dataclass

from autotune.search.assessment import Assessment
from autotune.search.history import Origin
from autotune.search.leaner_forms import doubtful_rewrites

ENOUGH, MOST = 20, 40
"""The lower and the higher limit, where the user gives none."""

_ISOLATING = Origin.BISECTION, Origin.RETEST, Origin.BARRIERS, Origin.RAISED_REGION


@dataclass(frozen=True)
class BuildLimit:
    """The limit on builds, which counts the `inherited` ones that had other constraints too."""

    asked: int | None
    inherited: int

    @property
    def most(self) -> int:
        return (self.asked or MOST) + self.inherited

    def __call__(self, assessment: Assessment) -> int:
        """Return the limit, which by default is lower once a mixed policy leads.

        Builds that meet or isolate a fault do not count towards the lower limit, and nor do those
        of leaner forms.
        """
        if (
            self.asked
            or not assessment.best
            or assessment.best.stock
            or assessment.history.rejected
        ):
            return self.most
        new = (tried for tried in assessment.trials if not tried.trial.reused)
        lost = sum(not t.trial.sound or t.miscompiled or t.trial.origin in _ISOLATING for t in new)
        history = assessment.history
        leaner = sum(trial.origin is Origin.LEANER_FORM for trial in history.trials.values())
        lower = max(ENOUGH + self.inherited + lost, history.builds - leaner)
        extra = len(doubtful_rewrites(assessment.setup.space)) if history.trimming else leaner
        return min(lower + extra, self.most)
