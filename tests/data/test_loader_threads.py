import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from autotune.data.loader import run_loader


def test_loaders_on_two_threads_keep_their_siblings_and_give_stdout_back(tmp_path):
    inside = {name: threading.Event() for name in "ab"}
    first_left = threading.Event()
    for name in inside:
        (tmp_path / name).mkdir()
        (tmp_path / name / "sibling.py").write_text(f"NAME = {name!r}")
        (tmp_path / name / "loader.py").write_text("from sibling import NAME")

    def read(name, leave):
        with run_loader(tmp_path / name / "loader.py", "NAME") as data:
            inside[name].set()
            leave.wait(0.3)
        first_left.set()
        return data

    stream, descriptor = sys.stdout, os.fstat(1)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(read, "a", inside["b"])
        inside["a"].wait(10)
        second = pool.submit(read, "b", first_left)
    assert (first.result(), second.result()) == ("a", "b")
    assert sys.stdout is stream and os.path.samestat(os.fstat(1), descriptor)
