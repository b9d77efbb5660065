import sys

import pytest

pytest.register_assert_rewrite("runs")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each file's first test that is not slow, so the subset follows files as they move."""
    short = [item for item in items if not item.get_closest_marker("slow")]
    for item in {item.path: item for item in reversed(short)}.values():
        item.add_marker(pytest.mark.quick)


@pytest.fixture(autouse=True, scope="module")
def quick_workers(request):
    """Only tests of workers, back ends, platforms and whole commands wait for an interpreter."""
    import forking

    needs_real = {"execute", "runtimes", "test_platforms.py"} & set(request.path.parts[-2:])
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux" and not needs_real:
            patch.setattr(forking.pool, "subprocess", forking.starting(forking.ServedWorker))
        yield


@pytest.fixture(autouse=True, scope="module")
def no_dry_builds(request):
    """A simulated run builds real engines, which takes seconds, only in the tests about that."""
    from autotune.evaluate.engines import dry_builds

    with pytest.MonkeyPatch.context() as patch:
        if request.path.name != "test_dry_builds.py":
            patch.setattr(dry_builds, "is_installed", lambda: False)
        yield


@pytest.fixture
def site(tmp_path):
    from runs import Site

    site = Site(tmp_path)
    yield site
    site.close()
