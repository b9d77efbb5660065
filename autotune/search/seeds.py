"""The initial design: the whole-model policies that are built before any is sampled."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from autotune.search.history import Origin, Proposal
from autotune.search.space import Point, Space, Stock
from autotune.spec.formats import FORMATS
from autotune.spec.policy import Policy, policy_key
from autotune.spec.tensors import Array


class Purpose(Enum):
    """What the search learns from a seed."""

    SAVED_POLICY = auto()
    """Whether the policy that the user gave still passes."""
    PLAIN = auto()
    """What TF32 means on this runtime, and the scale of the errors."""
    CANONICAL = auto()
    """What the canonical form does to the time and the error of fp16."""
    WIDE = auto()
    """Whether the fastest policy that rounds little is enough. It is near most winners."""
    FORMAT = auto()
    """The time and the error of one format in the products."""
    REWRITE = auto()
    """What a rewrite saves."""
    LAYOUT = auto()
    """Which layout suits a stock policy."""


@dataclass(frozen=True, kw_only=True)
class Seed(Proposal):
    purpose: Purpose
    stock: Stock | None
    """The stock policy that it builds, which is none if the user's constraints changed it."""


def seeds(space: Space, in_range: Array, saved: Policy | None) -> list[Seed]:
    """Return the distinct seeds, in the order in which they are built.

    `in_range` says, by group and format, which choices do not overflow.
    """
    distinct: dict[str, Seed] = {}
    for seed in (
        *([_seed(space, saved, Purpose.SAVED_POLICY)] if saved else []),
        *_plain_seeds(space),
        *_format_seeds(space, in_range),
        *_rewrite_seeds(space),
        *_layout_seeds(space.exported),
    ):
        distinct.setdefault(policy_key(seed.policy), seed)
    return list(distinct.values())


def _plain_seeds(space: Space) -> Iterator[Seed]:
    """Yield the stock policies, and fp16 in the canonical form.

    fp16 comes first, and then the policy that is likeliest to pass. Where a build times kernels,
    fp16 has by far the most to time, so the quick fp32 builds precede it.
    """
    stock, capabilities = space.exported, space.capabilities
    usual = stock.usual_options
    fp16 = [_stock_seed(stock, Stock.FP16, stock.uniform("fp16", "fp16", usual), Purpose.PLAIN)]
    fp32 = _stock_seed(stock, Stock.FP32, stock.uniform("fp32", "fp32"), Purpose.PLAIN)
    tf32 = _stock_seed(stock, Stock.TF32, stock.uniform("fp32", "fp32", usual), Purpose.PLAIN)
    if stock is not space and capabilities.is_weak(space.base):
        fp16 = []  # The FP16 flag is the stock build there.
    yield from (tf32, fp32, *fp16) if capabilities.builds_use_gpu else (*fp16, fp32, tf32)
    if stock is not space:
        policy = space.policy(space.uniform("fp16", "fp16", space.usual_options))
        yield _seed(space, policy, Purpose.CANONICAL, "fp16, rewritten")
    if flag_policy := space.flag_policy:
        yield _seed(space, flag_policy, Purpose.PLAIN, Stock.FLAG.value)


def _format_seeds(space: Space, in_range: Array) -> Iterator[Seed]:
    """Yield a seed for each format of the products. A group that would overflow takes fp32."""
    fp32 = space.index["fp32"]
    for purpose, label, choices in _product_formats(space):
        kept = in_range[np.arange(len(choices)), list(choices)] | ~space.allowed[:, fp32]
        point = Point(tuple(np.where(kept, choices, fp32).tolist()), space.usual_options)
        yield _seed(space, space.policy(point), purpose, label)


def _product_formats(space: Space) -> Iterator[tuple[Purpose, str, tuple[int, ...]]]:
    """Yield labelled choices that have the products in one format, and the rest in fp32.

    The wide one comes first. Its attention stays in fp16, in which it is fused into one kernel.
    Convolutions get `fp16_acc32` in a build of their own, so that a wrong result tells its kind.
    Those that are written as matrix products get it in the wide one, like any other product.
    """
    composite = [name for name in space.offered if FORMATS[name].products]
    narrow, summing = (space.uniform(name, "fp32").choices for name in ("fp16", "fp16_acc32"))
    families = np.array([group.kernel_family for group in space.groups])
    convolves = (families == "Conv") & ~(space.multipliable & space.multiplies_windows)

    def summing_in_fp32(where: Array) -> tuple[int, ...]:
        return tuple(np.where(where, summing, narrow).tolist())

    wide = summing_in_fp32(~convolves & (families != "attention"))
    if "fp16_acc32" in composite and wide != narrow:
        yield Purpose.WIDE, "products fp16_acc32", wide
        yield Purpose.FORMAT, "products fp16", narrow
    else:
        yield Purpose.WIDE, "products fp16", narrow
    if space.exported is not space:
        yield Purpose.FORMAT, "fp32+tf32, rewritten", space.uniform("fp32", "fp32").choices
    for name in composite[-1:]:
        products = "all products" if name == "fp16_acc32" else "products"
        yield Purpose.FORMAT, f"{products} {name}", space.uniform(name, "fp32").choices
    if "fp16_acc32" in composite:
        yield Purpose.FORMAT, "convolutions fp16_acc32", summing_in_fp32(convolves)


def _rewrite_seeds(space: Space) -> Iterator[Seed]:
    """Yield fp16 with each rewrite that saves kernels."""
    for change in space.early_alternatives:
        point = space.uniform("fp16", "fp16", space.usual_options.changed(change))
        yield _seed(space, space.policy(point), Purpose.REWRITE, f"fp16, {', '.join(change)}")


def _layout_seeds(space: Space) -> Iterator[Seed]:
    """Yield fp16 and fp32 in the layouts that the plain seeds left out."""
    if space.usual_options.layout != space.base.layout:
        fp16 = space.uniform("fp16", "fp16", space.base.changed({"tf32": True}))
        fp32 = space.uniform("fp32", "fp32", space.usual_options.changed({"tf32": False}))
        yield _stock_seed(space, Stock.FP16, fp16, Purpose.LAYOUT)
        yield _stock_seed(space, Stock.FP32, fp32, Purpose.LAYOUT)


def _stock_seed(space: Space, intended: Stock, point: Point, purpose: Purpose) -> Seed:
    """Return the seed at `point`, which bears a stock policy's name only if it builds one."""
    policy = space.policy(point, may_rescale=intended is not Stock.FP16)
    stock = space.stock(policy)
    label = stock.value if stock else f"{intended.value} where allowed"
    return Seed(policy, Origin.SEED, label, purpose=purpose, stock=stock)


def _seed(space: Space, policy: Policy, purpose: Purpose, label: str = "") -> Seed:
    origin = Origin.SAVED_POLICY if purpose is Purpose.SAVED_POLICY else Origin.SEED
    return Seed(policy, origin, label, purpose=purpose, stock=space.stock(policy))
