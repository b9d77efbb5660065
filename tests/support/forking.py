"""Real processes that start by forking, since importing takes longer than a whole small search."""

from __future__ import annotations

import atexit
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from types import SimpleNamespace

from autotune.workers import pool

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["autotune.cli", "autotune.workers.worker", "pytest"])


def start(function, out, err, temporary, *, fork_workers=True):
    """Run `function` in a process of its own, with its output in the files `out` and `err`."""
    process = _context.Process(target=_main, args=(function, out, err, temporary, fork_workers))
    process.start()
    return process


def _main(function, out, err, temporary, fork_workers):
    gc.freeze()
    for number, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    os.environ["TMPDIR"] = tempfile.tempdir = str(temporary)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if fork_workers:
        pool.subprocess = SimpleNamespace(**{**vars(subprocess), "Popen": _ForkedWorker})
    try:
        function()
    finally:
        atexit._run_exitfuncs()


class _ForkedWorker(subprocess.Popen):
    """Runs the program of `python -c PROGRAM` in a copy of this process."""

    def _execute_child(self, arguments, *_):
        caller = sys._getframe(1).f_locals
        ends = [caller[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        self.pid = os.fork()
        if self.pid:
            self._child_created = True
            os.close(ends[0])
            os.close(ends[1])
            return
        try:
            gc.freeze()
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for number, end in enumerate(ends):
                os.dup2(end, number)
            os.closerange(3, 1024)
            self._inherited, sys.stdin = sys.stdin, os.fdopen(0)
            exec(arguments[-1], {})
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
