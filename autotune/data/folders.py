"""Listing a folder as its owner sees it."""

from __future__ import annotations

import re
from pathlib import Path

_CLUTTER = {"__macosx", "__pycache__", "desktop.ini", "thumbs.db"}


def listing(folder: Path) -> list[Path]:
    """The entries with 2 before 10, and without hidden files or those that desktops leave."""
    entries = [
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER
    ]
    return sorted(entries, key=_natural)


def _natural(path: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]+)", path.stem.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name
