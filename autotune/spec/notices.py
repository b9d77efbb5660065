"""What a run has to tell, as data. The sentences are in `report/sentences/`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto


class Topic(Enum):
    """A kind of notice. Calling it with the facts that its sentence cites makes a notice."""

    def __call__(self, **facts: object) -> Notice:
        kept = {name: tuple(v) if isinstance(v, Iterator) else v for name, v in facts.items()}
        return Notice(self, kept)


@dataclass(frozen=True)
class Notice:
    """Something to tell the user. Code may branch on `topic`, and `str` gives the words."""

    topic: Topic
    facts: Mapping[str, object] = field(hash=False)

    def __str__(self) -> str:
        from autotune.report.notices import worded  # logging asks a message for its own text

        return worded(self)


class Caution(Topic):
    """A warning, or a cause that one cites."""

    SAME_DRAWS = auto()
    OTHER_DRAWS = auto()
    WIDER_KERNELS = auto()
    EMPTY_OUTPUT = auto()
    IGNORED_OUTPUTS = auto()
    RANDOM_INPUTS = auto()
    NOT_PROBED = auto()
    TIES_UNKNOWN = auto()
    UNPARSED = auto()
    GPU_SHARED = auto()
    NO_DRY_BUILDS = auto()
    SIMULATED = auto()
    TF32_OVERRIDE = auto()
    NEAR_CHANCE = auto()
    CLAMPED = auto()
    PROBE_FAILED = auto()
    DRIFT = auto()
    CONSTRAINT_IGNORED = auto()
    CPU_FALLBACK = auto()
    FP16_SUMS_ESTIMATED = auto()
    TIMING_CACHE_UNUSABLE = auto()
    STUDY_NOT_REUSED = auto()
    UNBUILDABLE = auto()
    NO_NARROW_KERNEL = auto()
    NO_BOUND = auto()
    HEAVY_TAIL = auto()
    LITTLE_ROOM = auto()
    BELOW_NOISE_FLOOR = auto()
    NOT_QUANTISED = auto()
    NO_FAST_PRODUCT = auto()
    STOPPED_BEFORE_QUANTISING = auto()
    NO_GAIN_EXPECTED = auto()
    WRONG_WHEN_QUANTISED = auto()
    NOT_TIMED_IN_TURN = auto()
    WEAK_TYPING = auto()
    CONVOLUTIONS_MULTIPLIED = auto()
    TF32_ALWAYS = auto()
    CONSTRAINT_SUSPECTED = auto()
    TF32_ERROR = auto()
    NO_NARROW_ROUNDING = auto()
    UNSTABLE = auto()
    NO_CURE = auto()
    OTHER_ENGINE = auto()
    CALIBRATION_CUT_SHORT = auto()
    POLICY_ADAPTED = auto()
    INTERRUPTED = auto()
    OTHER_GRAPH = auto()
    RENAMED = auto()
    UNUSED_OPERATORS = auto()
    UNUSED_PINS = auto()
    STATE_SUGGESTED = auto()
    DROP_IN_POINTS = auto()
    FEW_SAMPLES = auto()
    FEW_DISTINCT_SAMPLES = auto()
    AXES_FIXED_BY_SAMPLES = auto()
    AXES_FIXED_BY_DEFAULT = auto()
    PROFILE_UNCHECKED = auto()
    NEW_WEIGHTS = auto()
    CALIBRATED_AGAIN = auto()
    TUNED_ELSEWHERE = auto()
    NO_TIME_TO_CONFIRM = auto()
    NO_GRAPH_TO_CONFIRM = auto()
    FAULTY_OPERATOR = auto()
    SLOWER_WHEN_QUANTISED = auto()
    COSTLIER_WHEN_QUANTISED = auto()
    ALSO_INACCURATE = auto()
    FILE_STAYS = auto()


class Reason(Topic):
    """Why a layer has the precision that it has."""

    POLICY = auto()
    SAFEGUARD = auto()
    TAKES_THE_BUDGET = auto()
    NOTHING_FASTER = auto()
    SMALL_SOURCE = auto()
    CHEAP = auto()
    PINNED = auto()
    NO_FP16 = auto()
    OUT_OF_RANGE = auto()
    OVERFLOW = auto()
    CHANGES_A_SHAPE = auto()
    NOT_FINITE = auto()
    UNBUILDABLE = auto()
    MISCOMPILED = auto()
    LOWERS_THE_ERROR = auto()
    NOTABLE_SOURCE = auto()
    QUANTISED = auto()
    TOO_SENSITIVE_TO_QUANTISE = auto()
    NO_GAIN_FROM_QUANTISING = auto()


class Detail(Topic):
    """What `explain` found out about a layer."""

    FOLDED_NORM = auto()
    CHANGES_A_SHAPE = auto()
    TF32 = auto()
    QUANTISATION_NOISE = auto()
    ROUNDS = auto()
    COARSE_STEPS = auto()
    TIES = auto()
    NEAR_TIES = auto()
    CURED_BY_FP32 = auto()
    CURED_BY_BARRIER = auto()
    VALUES_OVERFLOW = auto()
    INNER_OVERFLOW = auto()
    CONSTANT_OVERFLOWS = auto()
    CONSTANT_VANISHES = auto()
    VALUE_VANISHES = auto()
    CLIPPING = auto()
    SHORTCUT_CLIPPED = auto()
    RESULT_CLIPPED = auto()
    CLAMPED = auto()
    CLAMPED_SIZE = auto()
    ELSEWHERE_TOO = auto()


class Progress(Topic):
    """A step of a run, or a part of the line that reports a trial."""

    LABEL_ORDER = auto()
    EXPORTING = auto()
    REFERENCE = auto()
    PROFILE = auto()
    SUBSET = auto()
    WIDER_SUBSET = auto()
    CALIBRATING = auto()
    PROBING_QUANTISATION = auto()
    REWRITING = auto()
    REWRITES_DROPPED = auto()
    PROBING = auto()
    REUSING = auto()
    PROBING_AGAIN = auto()
    TIMING = auto()
    CONFIRMING = auto()
    CHECKING_FASTER = auto()
    DATABASE_AWAY = auto()
    CHECKING = auto()
    ROOM_TO_QUANTISE = auto()
    COMPARING = auto()
    RUNTIME = auto()
    FINISHING = auto()
    BUILDING = auto()
    BISECTING = auto()
    TIME_LEFT = auto()
    REJECTED = auto()
    PROBES_RUN = auto()
    EXTRA_PROBES_RUN = auto()
    TRIAL = auto()
    BEST_TRIAL = auto()
    TRIAL_BUILT = auto()
    STATUS = auto()
    STATUS_WITHOUT_BEST = auto()
    FAILED = auto()
    UNSTABLE = auto()
    MEASURED = auto()
    LATENCY = auto()
    COST = auto()
    SHARE_OF_BUDGET = auto()
    TIMES_THE_BUDGET = auto()
    OVER_THE_BUDGET = auto()
