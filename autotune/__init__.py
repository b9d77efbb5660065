"""Find the fastest mixed-precision engine that stays within an error budget.

Only the names in `__all__` are public. Progress is logged to the `autotune` logger.
"""

import logging

from autotune._version import __version__
from autotune.api.applying import apply
from autotune.api.building import build
from autotune.api.loading import load
from autotune.api.result import Result
from autotune.api.tuning import tune
from autotune.errors import AutotuneError, BackendError, BudgetNotMet, InputError
from autotune.policy import Policy

__all__ = [
    "AutotuneError",
    "BackendError",
    "BudgetNotMet",
    "InputError",
    "Policy",
    "Result",
    "__version__",
    "apply",
    "build",
    "load",
    "tune",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
