"""The chart of a run."""

import pytest
from matplotlib.image import imread

from harness.report import chart


def test_outcomes_differ_in_shape_and_not_only_in_colour():
    marks = (chart.PASSES, chart.FAILS, chart.SOMETIMES, chart.DIFFERENT, chart.UNTESTED)
    assert len({mark.marker for mark in marks}) == len(marks)


@pytest.mark.charts
def test_a_matrix_is_drawn_as_a_grid_with_a_row_for_each_variant(rig, monkeypatch):
    result = rig.run("caching and prompt >= 120", matrix={"prefix_caching": [True, False]})
    assert imread(rig.out / "chart.png").shape[1] > 900
    drawn = []
    monkeypatch.setattr(chart, "legend", lambda figure, marks: drawn.extend(figure.axes))
    chart.render_chart(result)
    assert [label.get_text() for label in drawn[0].get_yticklabels()] == ["prefix_caching=true", "prefix_caching=false"]
    crosses = [(*line.get_xdata(), *line.get_ydata()) for line in drawn[0].lines if line.get_marker() == "X"]
    assert ([label.get_text() for label in drawn[0].get_xticklabels()], crosses) == (["100", "119", "120"], [(2, 0)])
