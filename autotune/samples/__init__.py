"""Samples and their shapes: reading them, making them up, and saving them as golden files."""

from autotune.samples.flags import Shapes, format_profile, parse_profile
from autotune.samples.golden import write_golden
from autotune.samples.inputs import load_samples
from autotune.samples.outputs import load_outputs
from autotune.samples.profile import complete_profile, resize
from autotune.samples.sources import Data
from autotune.samples.synthetic import Hint, random_samples

__all__ = [
    "Data",
    "Hint",
    "Shapes",
    "complete_profile",
    "format_profile",
    "load_outputs",
    "load_samples",
    "parse_profile",
    "random_samples",
    "resize",
    "write_golden",
]
