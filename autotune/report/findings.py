"""The findings that qualify a verdict, each in a sentence or two."""

from __future__ import annotations

from autotune.report import profiles, safeguards
from autotune.report.candidates import outcome, time_of
from autotune.report.figures import count, error_text, figure, round_up
from autotune.report.verdict import tie_advice
from autotune.report.where import padding_advice
from autotune.rewrites import Rewrite, Stage, rewrites_of
from autotune.spec.caller import option
from autotune.spec.errors import some
from autotune.spec.summary import HELD_OUT_SHARE, Candidate, Summary, Unseen

_TIE_HEADROOM = 2  # the largest gap grows with more samples


def findings(summary: Summary) -> list[str]:
    """Return the qualifications of the verdict, and then the changes to the model."""
    return [*qualifications(summary), *modifications(summary)]


def qualifications(summary: Summary) -> list[str]:
    """Return the figures by profile, and whatever qualifies the verdict."""
    sentences = [
        *profiles.by_profile(summary),
        profiles.memory(summary),
        task_score(summary),
        summary.unseen and _unseen(summary.unseen),
        cost_of_margin(summary),
        ties(summary),
        padding_advice(summary.where),
        cost_of_exact_matching(summary),
        *_below_noise_floor(summary),
    ]
    return [sentence for sentence in sentences if sentence]


def modifications(summary: Summary) -> list[str]:
    """Return a sentence on the barriers, on each safeguard and on each rewrite."""
    return [
        *(_barriers(summary) if summary.barriers else ()),
        *safeguards.describe(summary),
        *(rewrite.description for rewrite in applied_rewrites(summary)),
    ]


def ties(summary: Summary) -> str | None:
    if not summary.ties:
        return None
    subject = "1 index differs" if summary.ties == 1 else f"{summary.ties:,} indices differ"
    return f"{subject} from the reference where its scores tie, which is no error."


def _below_noise_floor(summary: Summary) -> list[str]:
    floors = {} if summary.met else summary.noise_floor
    low = [label for label, floor in floors.items() if summary.budget.get(label, floor) < floor]
    sentences = [
        f"The limit on {label}, {error_text(summary.budget[label])}, is below the noise floor: "
        f"fp32 itself moves by about {error_text(floors[label])} when only its rounding changes."
        for label in low[:3]
    ]
    if len(low) > 3:
        sentences.append(f"The same holds for {count(len(low) - 3, 'more limit')}.")
    return sentences


def applied_rewrites(summary: Summary) -> list[Rewrite]:
    """Return the policy's rewrites. Rescaling is left out, since it is among the safeguards."""
    rewrites = rewrites_of(Stage.CANONICAL, Stage.SPEED, Stage.WORKAROUND)
    return [rewrite for rewrite in rewrites if rewrite.settings_in(summary.options)]


def task_score(summary: Summary) -> str | None:
    if (task := summary.task) is None:
        return None
    text = (
        f"The score ({task.name}) is {task.score:.4g} on {count(task.items, 'item')}, against "
        f"the original model's {task.original:.4g}."
    )
    if task.interval is None:
        return f"{text} Those are too few for a confidence interval."
    low, high = task.interval
    if low == high:
        return f"{text} The drop is the same on every part of them, which gives no interval."
    text += f" The drop is {task.drop:.2g}, with a 95% interval of {low:.2g} to {high:.2g}."
    if summary.met and high > summary.budget[task.label]:
        text += " That reaches past the limit; more items would narrow it."
    return text


def bound_in_brief(summary: Summary) -> str | None:
    """Return the bound on other inputs in one line."""
    if (unseen := summary.unseen) is None:
        return None
    if not unseen.items:
        return f"No {unseen.item} was held out, so nothing can be said of other inputs."
    return (
        f"With {unseen.confidence:.0%} confidence, under {_share(unseen.bound)} of {unseen.item}s "
        "like yours will exceed the budget."
    )


def _share(value: float) -> str:
    return f"{round_up(float(f'{100 * value:.12g}')):g}%"


def _unseen(unseen: Unseen) -> str:
    text = f"No {unseen.item} was held out, so nothing can be said of other inputs."
    if unseen.items:
        text = (
            f"{unseen.exceeded:,} of {count(unseen.items, f'unseen {unseen.item}')} exceeded the "
            f"budget, so with {unseen.confidence:.0%} confidence fewer than "
            f"{_share(unseen.bound)} of others like them will."
        )
    if unseen.items < unseen.items_needed and not unseen.exceeded:
        text += (
            f" A bound of {_share(unseen.target)} would take "
            f"{count(unseen.items_needed, unseen.item)} held out, which is "
            f"{HELD_OUT_SHARE * unseen.items_needed:,} in all."
        )
    return text


def cost_of_margin_in_brief(summary: Summary) -> str | None:
    """Return the gist of `cost_of_margin` in one line."""
    if (other := summary.fastest_passing) is None:
        return None
    return f"The faster trial {other.number} passes narrowly; {option('margin', 0)} accepts that."


def cost_of_margin(summary: Summary) -> str | None:
    """Return how much faster an engine is that passed with too little room, if there is one."""
    if (other := summary.fastest_passing) is None:
        return None
    return (
        f"{_faster(summary, other)}, and took {other.budget_used or 0:.0%} of the budget on all "
        f"samples, which leaves too little for other inputs. To accept anything within the "
        f"budget, give {option('margin', 0)}."
    )


def _faster(summary: Summary, other: Candidate) -> str:
    winner = outcome(summary)
    slow, fast = winner and time_of(summary, winner), time_of(summary, other)
    gain = f"{figure(slow / fast)} times as fast as" if slow and fast else "faster than"
    how = "" if summary.measured else " in simulation"
    return f"Trial {other.number} ({other.label}) is {gain} the winner{how}"


def cost_of_exact_matching(summary: Summary) -> str | None:
    if (ruled_out := summary.ruled_out) is None:
        return None
    other = ruled_out.candidate
    nodes = [f"{operator} {name!r}" for name, operator in ruled_out.picked_by.items()]
    what = f"the picks of {' and '.join(nodes[:3])}" if nodes else "every value"
    text = (
        f"{_faster(summary, other)}, and misses only on {some(ruled_out.outputs)}, where {what} "
        "must match."
    )
    if other.tie_gap:
        return f"{text} {tie_advice(other.tie_gap, headroom=_TIE_HEADROOM)}"
    flags = option("max_err", *(f"{name}=1" for name in ruled_out.outputs))
    return text if nodes else f"{text} For rounded numbers, {flags} allows one step."


def _barriers(summary: Summary) -> list[str]:
    sentences = [
        f"Fusion is broken by {count(len(summary.barriers), 'barrier')}: "
        f"{some(summary.barriers)}. A barrier is an extra output, which whoever runs the "
        "engine must bind; autotune.load does so."
    ]
    if other := summary.without_barriers:
        facts: list[str] = [other.standing]
        if (time := time_of(summary, other)) is not None:
            text = f"{figure(time)} ms" if summary.measured else f"modelled cost {figure(time)}"
            facts.append(text)
        if other.budget_used is not None:
            facts.append(f"error {other.budget_used:.3g} times the limit")
        sentences.append(f"The best without barriers is {other.label}: {', '.join(facts)}.")
    return sentences
