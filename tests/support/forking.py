"""Real processes that start by forking, since importing takes longer than a whole small search."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest

from autotune.evaluate.engines import dry_builds
from autotune.execute import pool

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["warm_up"])


def start(function, out, err, temporary, *, fork_workers=True):
    """Run `function` in a process of its own, with its output in the files `out` and `err`."""
    return _forked(_main, function, out, err, temporary, fork_workers)


def starting(worker):
    """A `subprocess` module whose Popen is `worker`."""
    return SimpleNamespace(**{**vars(subprocess), "Popen": worker})


def _forked(target, *arguments):
    # The server of Python 3.11 ignores `sys.path`, and silently skips what it cannot import.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        forkserver.ensure_running()
    process = _context.Process(target=target, args=arguments)
    process.start()
    return process


def _main(function, out, err, temporary, fork_workers):
    gc.freeze()
    for number, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    os.environ["TMPDIR"] = tempfile.tempdir = str(temporary)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    dry_builds.is_installed = lambda: False  # as in conftest.py
    if fork_workers:
        pool.subprocess = starting(_ForkedWorker)
    try:
        function()
        status = 0
    except SystemExit as ended:
        status = ended.code
    gc.collect()  # a forked process skips the finalizers that an interpreter runs as it exits
    sys.exit(status)


class _ForkedWorker:
    """As much of Popen as a pool uses. It runs `python -c PROGRAM` in a copy of this process."""

    def __init__(self, arguments, *, stderr, **_):
        (its_input, requests), (replies, its_output) = os.pipe(), os.pipe()
        self.pid, self.returncode = os.fork(), None
        if self.pid == 0:
            _become_worker(arguments[-1], its_input, its_output, stderr.fileno())
        os.close(its_input)
        os.close(its_output)
        self.stdin, self.stdout = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")

    def poll(self):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("worker", timeout)
            time.sleep(0.001)
        return self.returncode

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


class ServedWorker:
    """The same for a process with threads, which must not fork. The fork server does it."""

    def __init__(self, arguments, *, stderr, env, **_):
        (its_input, requests), (replies, its_output) = os.pipe(), os.pipe()
        theirs = [Connection(each) for each in (its_input, its_output, os.dup(stderr.fileno()))]
        with mock.patch.dict(sys.modules, __main__=ModuleType("__main__")):  # not to be run again
            self._process = _forked(_serve, arguments[-1], env, theirs)
        for each in theirs:
            each.close()
        self.stdin, self.stdout = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
        self.pid, self.kill = self._process.pid, self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("worker", timeout)
        return self.returncode


def _serve(program, environment, streams):
    os.environ.clear()
    os.environ.update(environment)
    _become_worker(program, *(each.fileno() for each in streams))


def _become_worker(program, *streams):
    try:
        gc.freeze()
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        os.closerange(3, 1024)
        exec(program, {})
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
