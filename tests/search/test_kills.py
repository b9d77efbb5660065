"""SIGKILL at any moment loses no finished trial, and leaves nothing that stops the next run."""

import os
import random
import signal
import sys
from functools import partial

import pytest
from runs import Site, finished_keys, is_gone, wait_for

MOMENTS = 20
TRIALS = 4


def kill_at(moment, folder):
    """Moments are counted in file operations, so they do not depend on the machine's speed."""
    command, tally = os.getpid(), str(folder / "tally")

    def count(event, arguments):
        if event in ("open", "os.rename", "os.mkdir", "os.remove"):
            path = str(arguments[0])
            reads = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
            counts = path.endswith(".onnx") or not (reads or path.endswith((".lock", ".queue")))
            if counts and path.startswith(str(folder)) and path != tally:
                with open(tally, "ab", buffering=0) as stream:  # noqa: PTH123
                    stream.write(b".")
                    if stream.tell() == moment:
                        os.kill(command, signal.SIGKILL)

    sys.addaudithook(count)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("undisturbed"))
    run = site.run(trials=TRIALS, before=partial(kill_at, None, site.path))
    return (site.path / "tally").stat().st_size, run.rig.keys("trial"), run.winner


@pytest.mark.parametrize("part", range(MOMENTS))
def test_a_run_killed_at_a_random_moment_resumes(site, undisturbed, part):
    total, keys, winner = undisturbed
    moment = 1 + int((part + random.Random(part).random()) / MOMENTS * total)
    killed = site.run(trials=TRIALS, before=partial(kill_at, moment, site.path), status=-9)
    finished = finished_keys(site.journal) if site.journal.exists() else []
    assert len(finished) >= len(killed.rig.keys("trial")) - 1
    if (site.out / "result.json").exists():
        killed.check_results()
    wait_for(lambda: all(is_gone(entry["pid"]) for entry in killed.rig.entries("build")))

    rerun = site.run(trials=TRIALS)
    baseline, *measured = rerun.rig.keys("trial")
    assert baseline == keys[0] and measured == [key for key in keys[1:] if key not in finished]
    assert finished_keys(site.journal) == keys
    assert rerun.winner == winner and rerun.result["trials"] == TRIALS
    assert site.scratch() == [] and not (site.out / ".autotune-staging").exists()
