"""Run several commands at once on one GPU. While one is timing, the others are paused.

    python benchmarks/together.py LOGS 'COMMAND' ['COMMAND' ...]

Searches that share a GPU lock wait for one another's builds, which take minutes on full TensorRT.
Here each command has a lock of its own, and whichever holds its lock alone has the whole machine.
Builds still share the GPU, and run times mean nothing. LOGS/0.log has the first one's output.
"""

from __future__ import annotations

import argparse
import fcntl
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

POLL_SECONDS, LISTING_SECONDS = 0.005, 0.5


class Command:
    def __init__(self, line: str, log: Path, scratch: Path) -> None:
        scratch.mkdir()
        self._scratch = scratch
        # A paused process may hold the lock of CUDA's cache, so that is not shared either.
        env = {**os.environ, "TMPDIR": str(scratch), "CUDA_CACHE_PATH": str(scratch / "cuda")}
        with log.open("wb") as stream:
            self.process = psutil.Popen(line, shell=True, stdout=stream, stderr=stream, env=env)
        self._family: list[psutil.Process] = []

    def is_timing(self) -> bool:
        for path in self._scratch.glob("*/GPU-*.lock"):
            with path.open() as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return True
        return False

    def find_family(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._family = [self.process, *self.process.children(recursive=True)]

    def each(self, action: Callable[[psutil.Process], None]) -> None:
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                action(process)


def follow_families(commands: Sequence[Command]) -> None:
    """Listing processes is too slow to do in a turn. A new one takes a while to start CUDA."""
    while True:
        for command in commands:
            command.find_family()
        time.sleep(LISTING_SECONDS)


def supervise(commands: Sequence[Command]) -> None:
    paused: list[Command] = []
    while running := [each for each in commands if each.process.poll() is None]:
        awake_first = sorted(running, key=paused.__contains__)
        timing = next((each for each in awake_first if each.is_timing()), None)
        wanted = [each for each in running if each is not timing] if timing else []
        for command in set(wanted) - set(paused):
            command.each(psutil.Process.suspend)
        for command in set(paused) - set(wanted):
            command.each(psutil.Process.resume)
        paused = wanted
        time.sleep(POLL_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logs", type=Path)
    parser.add_argument("commands", nargs="+")
    arguments = parser.parse_args()
    arguments.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        commands = [
            Command(line, arguments.logs / f"{index}.log", Path(scratch, str(index)))
            for index, line in enumerate(arguments.commands)
        ]
        threading.Thread(target=follow_families, args=(commands,), daemon=True).start()
        try:
            supervise(commands)
        finally:
            for command in commands:
                command.each(psutil.Process.resume)
    pairs = zip(arguments.commands, commands, strict=True)
    sys.exit("\n".join(f"failed: {line}" for line, each in pairs if each.process.poll()) or None)


if __name__ == "__main__":
    main()
