import pytest

pytest.register_assert_rewrite("runs")


@pytest.fixture
def site(tmp_path):
    from runs import Site

    site = Site(tmp_path)
    yield site
    site.close()
