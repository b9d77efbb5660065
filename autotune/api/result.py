"""What `tune` and `build` return."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotune.errors import BackendError
from autotune.files import sha256_of
from autotune.folder import RESULTS, publish
from autotune.policy import Policy, policy_text
from autotune.report.html import render
from autotune.search.scratch import Scratch
from autotune.summary import Summary


class Result:
    """A verdict, and if the budget was met, the confirmed files. `save` writes them out."""

    def __init__(
        self, summary: Summary, policy: Policy, folder: Path | None, inputs: Sequence[Path]
    ) -> None:
        self._summary, self._policy, self._inputs = summary, policy, list(inputs)
        self._policy_file = policy_text(policy).encode() if summary.met else None
        self._scratch = None
        if folder is not None:
            self._scratch = Scratch()
            folder.rename(self._scratch.path / "files")

    @property
    def met(self) -> bool:
        return self._summary.met

    @property
    def measured(self) -> bool:
        """False in simulation."""
        return self._summary.measured

    @property
    def backend(self) -> str:
        return self._summary.backend

    @property
    def verdict(self) -> str:
        """The outcome, in words."""
        return self._summary.verdict

    @property
    def latency_ms(self) -> float | None:
        """The median on the GPU; None in simulation."""
        return self._summary.latency_ms

    @property
    def errors(self) -> dict[str, float | None]:
        """By output or slice. None stands for a NaN, an infinity or a wrong shape."""
        return dict(self._summary.errors)

    @property
    def trials(self) -> int:
        return self._summary.trials

    @property
    def warnings(self) -> tuple[str, ...]:
        return self._summary.warnings

    @property
    def policy(self) -> Policy:
        """The winner's, or on a miss the closest candidate's."""
        return self._policy

    def to_dict(self) -> dict[str, Any]:
        """The contents of result.json."""
        return self._summary.model_dump(mode="json")

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write the results whole or not at all, moving earlier ones to `previous/`.

        Returns the files written. A miss writes only result.json and report.html.
        """
        publish(Path(folder), self._write, self._inputs)
        return [path for name in RESULTS if (path := Path(folder, name)).exists()]

    def __repr__(self) -> str:
        return f"<Result: {self.verdict}>"

    def _write(self, staging: Path) -> None:
        engine = self._summary.engine
        if self._scratch is not None and engine is not None:
            for path in (self._scratch.path / "files").iterdir():
                if path.name in RESULTS:
                    shutil.copyfile(path, staging / path.name)
            if sha256_of(staging / engine.file) != engine.sha256:
                raise BackendError(f"{engine.file} changed after it was confirmed")
        if self._policy_file is not None:
            (staging / "policy.json").write_bytes(self._policy_file)
        (staging / "report.html").write_text(render(self._summary), encoding="utf-8")
        text = self._summary.model_dump_json(indent=2) + "\n"
        (staging / "result.json").write_text(text, encoding="utf-8")
