import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))
pytest.register_assert_rewrite("runs")


@pytest.fixture
def site(tmp_path):
    from runs import Site

    site = Site(tmp_path)
    yield site
    site.close()
