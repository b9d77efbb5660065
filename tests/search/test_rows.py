"""The rows on which layers are probed."""

import nets
import numpy as np
import pytest

from autotune.api.explaining import explain
from autotune.search import probes
from autotune.search.rows import Row, draw_rows


@pytest.mark.parametrize("count", [1, 2, 5, 32])
def test_the_weighted_rows_have_the_mean_error_of_all(count):
    errors = np.random.default_rng(0).pareto(1.0, (3, 1, 32))
    rows = draw_rows([0, 2, 3], list(errors), count)
    by_sample = dict(zip([0, 2, 3], errors[:, 0], strict=True))
    chosen = [by_sample[row.sample][row.index] * row.weight for row in rows]
    assert len(rows) <= count
    assert np.mean(chosen) == pytest.approx(errors.mean())


@pytest.mark.parametrize("errors", [[], [None], [np.zeros((1, 4))], [np.full((1, 4), np.nan)]])
def test_without_errors_to_go_by_the_first_rows_are_taken(errors):
    assert draw_rows(range(len(errors)), errors, 2) == [Row(0, 0), Row(0, 1)]


def test_a_layer_that_only_one_rare_row_suffers_from_is_found(monkeypatch):
    rng = np.random.default_rng(0)
    model = nets.net(
        """g (float[N, 32] a, float[N, 32] b) => (float[N, 32] y) {
            usual = MatMul(a, v)
            rare = MatMul(b, w)
            y = Add(usual, rare)
        }""",
        v=nets.normal(rng, 32, 32),
        w=nets.normal(rng, 32, 32),
    )
    data = [{"a": nets.normal(rng, 16, 32), "b": np.zeros((16, 32), "f4")} for _ in range(3)]
    data[2]["b"][11] = 100 * nets.normal(rng, 32)
    monkeypatch.setattr(probes, "_WORK_PER_CORE", 1)  # as for a large model: one row
    shares = {f.layer: f.share for f in explain(model, data=data, backend="simulate").layers}
    assert shares["rare"] > 100 * shares["usual"]
