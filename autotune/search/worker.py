"""A worker process: it runs one task at a time, and dies with the process that started it."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import queue
import signal
import sys
import threading
import traceback
from typing import IO, Any

from autotune.errors import AutotuneError, BackendError, DiskError, one_line
from autotune.search import wire

_PR_SET_PDEATHSIG = 1


def main() -> None:
    if sys.platform == "linux":  # works even while a hung library holds the interpreter
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints goes to the log
    faulthandler.enable()
    tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(sys.stdin.buffer, tasks), daemon=True).start()

    from autotune.search.bench import Bench

    bench = Bench(lambda waiting: wire.send(replies, ("waiting", waiting)))
    while True:
        function, arguments = tasks.get()
        try:
            reply = "done", function(bench, *arguments)
        except AutotuneError as error:
            reply = "error", error
        except OSError as error:
            reply = "error", DiskError(f"a worker cannot use its scratch files: {error}")
        except Exception as error:
            traceback.print_exc()
            reply = "error", BackendError(f"{type(error).__name__}: {one_line(error)}")
        wire.send(replies, reply)


def _listen(stream: IO[bytes], tasks: queue.SimpleQueue[Any]) -> None:
    try:
        while True:
            tasks.put(wire.receive(stream))
    except EOFError:
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
