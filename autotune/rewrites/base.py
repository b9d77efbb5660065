"""The interface of a rewrite, and the registry that gives each one its place in a policy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum
from typing import Any, ClassVar, TypeVar

from autotune.ir.model import Model
from autotune.rewrites.draft import Draft
from autotune.spec.policy import Options, add_rewrite_option
from autotune.spec.tensors import Tensors


class Stage(Enum):
    """When a rewrite runs. The stages are listed in the order in which they change a graph."""

    CANONICAL = "before the search, so that a policy names the layers of its result"
    RANGE = "where the probes find an overflow, and a policy puts those layers in fp16"
    SPEED = "after the precisions are chosen, as an option that the search switches on and off"
    WORKAROUND = "after those, once the search has found a kind of the runtime's kernels faulty"
    PARSER = "last, and whatever the policy says, for a runtime whose parser needs it"


class Rewrite(ABC):
    """A change to the graph that keeps its function.

    Saved policies rely on what a rewrite writes, and on the names of the nodes that it adds. To
    change either, add a rewrite with a new name.
    """

    name: ClassVar[str]
    """The key of its settings in a policy's `options`."""
    description: ClassVar[str]
    """A whole sentence that tells a reader of the report what was changed, and why."""
    stage: ClassVar[Stage] = Stage.SPEED
    settings_type: ClassVar[Any] = bool
    """The type that a policy's settings must have. A mapping is keyed by layer name."""
    runtimes: ClassVar[tuple[str, ...] | None] = None
    """The runtimes on which the search tries it, as their capabilities name them, or else all."""
    saves_kernels: ClassVar[bool] = False
    """Whether it may save enough time to be tried in the first builds, and not after the last."""
    adds_kernels: ClassVar[bool] = False
    """Whether it may cost time, so that the search tries its best policy without this rewrite."""

    @abstractmethod
    def apply(self, draft: Draft, settings: Any) -> bool:
        """Change the graph wherever this rewrite applies, and return whether it changed."""

    def settings_for(self, model: Model, samples: Sequence[Tensors]) -> Any:
        """Return the settings for this model, or a false value if the rewrite does not apply."""
        return self.apply(Draft(model), True)

    def suits(self, runtime: str) -> bool:
        """Return whether the search tries this rewrite on that runtime."""
        return self.runtimes is None or runtime in self.runtimes

    def settings_in(self, options: Options) -> Any:
        """Return this rewrite's settings in `options`, or None if it is off."""
        return options.rewrites.get(self.name)

    def rewritten(self, model: Model, settings: Any) -> Model:
        """Return the changed model, or `model` itself if the rewrite does not apply."""
        draft = Draft(model)
        return draft.finish() if self.apply(draft, settings) else model


REWRITES: dict[str, Rewrite] = {}
"""Every rewrite by name. Those of one stage run in this order."""

_Registered = TypeVar("_Registered", bound=Rewrite)


def register(rewrite: _Registered) -> _Registered:
    """Let policies name `rewrite`, the search try it, and reports describe it."""
    REWRITES[rewrite.name] = rewrite
    if rewrite.stage is not Stage.PARSER:
        add_rewrite_option(rewrite.name, rewrite.settings_type, rewrite.description)
    return rewrite


def rewrites_of(*stages: Stage) -> list[Rewrite]:
    """Return the rewrites of `stages`, in the order in which they run."""
    return [rewrite for stage in stages for rewrite in REWRITES.values() if rewrite.stage is stage]
