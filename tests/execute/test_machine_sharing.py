"""How many builds run at once, and who may use the GPU when."""

import threading
from types import SimpleNamespace

import psutil
import pytest

from autotune.evaluate import capacity
from autotune.evaluate.context import Context
from autotune.evaluate.engines.engine_calls import Description
from autotune.execute.gpu_lock import GpuLock
from autotune.runtimes import machine
from autotune.runtimes.capabilities import Capabilities

GIB = 2**30


@pytest.mark.parametrize(
    ("host", "gpu", "shared", "builds_use_gpu", "jobs"),
    [
        (64, 64, False, False, 6),
        (8, 64, False, False, 3),
        (64, 4, False, False, 3),
        (8, 8, True, False, 1),
        (1, 64, False, False, 1),
        (64, 64, False, True, 1),
    ],
)
def test_jobs_fit_the_free_memory(monkeypatch, host, gpu, shared, builds_use_gpu, jobs):
    monkeypatch.setattr(capacity, "cores", lambda: 32)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=host * GIB))
    monkeypatch.setattr(machine, "free_gpu_bytes", lambda _: gpu * GIB)
    monkeypatch.setattr(machine, "shares_memory", lambda: shared)
    found = Description(None, "GPU-0", Capabilities(builds_use_gpu=builds_use_gpu), 2 * GIB)
    assert capacity.jobs_that_fit(found, weight_bytes=0) == jobs
    if builds_use_gpu:
        assert capacity.jobs_that_fit(found, weight_bytes=0, builds_in_turn=True) == 6


def crowd_the_gpu():
    machine.gpu_processes = lambda _: 2


def test_another_process_on_the_gpu_is_announced(site):
    run = site.run(trials=2, before=crowd_the_gpu)
    assert any("another process is using the GPU" in each for each in run.result["warnings"])
    assert "Estimated time left: at most" in run.output


def test_timing_waits_for_every_other_use_of_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    waiting, timing = threading.Event(), threading.Event()
    checker, timer = Context(lambda _: None), Context(lambda _: waiting.set())
    checker.backend = timer.backend = SimpleNamespace(gpu_id=lambda: "GPU-0")

    def time_it():
        with timer.gpu(alone=True):
            timing.set()

    thread = threading.Thread(target=time_it)
    with checker.gpu(alone=False), checker.gpu(alone=False):
        thread.start()
        assert waiting.wait(240) and not timing.wait(0.2)
    thread.join()
    assert timing.is_set()


def test_every_waiting_timing_goes_before_the_next_build(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    waiting, order = threading.Semaphore(0), []

    def take_turn(alone):
        with GpuLock("GPU-0", alone, lambda starts: starts and waiting.release()):
            order.append(alone)

    threads = [threading.Thread(target=take_turn, args=[alone]) for alone in (True, False, True)]
    with GpuLock("GPU-0", False, lambda _: None):
        for thread in threads:
            thread.start()
            assert waiting.acquire(timeout=240)
            thread.join(0.3)
    for thread in threads:
        thread.join()
    assert order == [True, True, False]


def test_a_long_check_gives_way_to_timing(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    timed = threading.Event()
    checker, timer = Context(lambda _: None), Context(lambda _: None)
    checker.backend = timer.backend = SimpleNamespace(gpu_id=lambda: "GPU-0")

    def time_it():
        with timer.gpu(alone=True):
            timed.set()

    thread = threading.Thread(target=time_it)
    with checker.gpu(alone=False) as turn:
        thread.start()
        for _ in range(2400):
            turn.give_way()
            if timed.wait(0.1):
                break
        assert timed.is_set()
    thread.join()


def test_builds_that_use_the_gpu_overlap_when_jobs_are_asked_for(site):
    faults = {("build", 2): "wait", ("build", 3): "wait"}
    run = site.start("--jobs", 2, builds_use_gpu=True, faults=faults).reach("build", 3)
    assert len(run.rig.keys("trial")) == 1
    run.rig.release()
    assert run.finish().result["trials"] == 5


@pytest.mark.parametrize("alone", [True, False])
def test_the_lock_asks_only_for_what_nfs_grants(monkeypatch, alone):
    fcntl, granted = pytest.importorskip("fcntl"), []

    def flock(file, kind):
        granted.append(file.readable() if kind == fcntl.LOCK_SH else file.writable())

    monkeypatch.setattr(fcntl, "flock", flock)
    with GpuLock("GPU-nfs", alone, lambda waiting: None):
        assert granted == [True, True]
