"""The chart of a run, and the order of its search on the page."""

import pytest
from matplotlib.image import imread

import harness
from harness.models.rules import Rule, Sum
from harness.records.measures import Measures
from harness.report import chart, figures
from harness.report.chart_sums import failing_bar, passing_bar
from harness.report.figures import FAILS, PASSES
from harness.report.search_order import search_order
from harness.report.stretches import presumed, scale_of, stretches
from tests.report.test_evidence import BAND, SAVED, as_run, edge, finding

OVERRUN = "497 prompt + 1 generated + 15 speculative > the draft's 512 positions"


def alone(found):
    return as_run(found).model_copy(update={"probe_log": []})


@pytest.fixture
def panels(monkeypatch):
    """Return a function that draws a result, and returns its panels without making a PNG of them."""

    def draw(result):
        from matplotlib.figure import Figure

        figure = Figure(layout="constrained")
        monkeypatch.setattr(chart, "png", lambda draw, width, height: draw(figure))
        chart.render_chart(result)
        return figure.axes

    return draw


def texts(panel):
    return {text.get_text() for text in panel.texts}


def test_outcomes_differ_in_shape_and_not_only_in_colour():
    marks = (PASSES, FAILS, figures.SOMETIMES, figures.STRAY, figures.DIFFERENT, figures.UNTESTED)
    assert len({mark.marker for mark in marks}) == len(marks)


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (edge(120, {100: (1, 0), 200: (0, 1)}), [(99.5, 119.5, PASSES), (119.5, 200.5, FAILS)]),
        (finding({100: (1, 0), 200: (0, 1)}), [(99.5, 100.5, PASSES), (199.5, 200.5, FAILS)]),
        (edge(120, {90: (1, 0), 100: (3, 1)}, stray_failures=[100]), [(89.5, 119.5, PASSES), (119.5, 120.5, FAILS)]),
        (BAND, [(99.5, 100.5, PASSES), (129.5, 130.5, FAILS)]),
        (finding({0.5: (1, 0), 0.7: (1, 0), 0.9: (0, 1)}), [(0.5, 0.7, PASSES), (0.9, 0.9, FAILS)]),
        (finding({"a": (1, 0), None: (0, 1)}), [(-0.5, 0.5, PASSES), (0.5, 1.5, FAILS)]),
    ],
    ids=["boundary", "gap", "stray", "band", "fractions", "names"],
)
def test_a_stretch_joins_only_neighbours_that_did_the_same(found, expected):
    assert stretches(found, scale_of(alone(found))) == expected


def test_only_a_boundary_presumes_anything_of_what_was_not_tried():
    found = edge(120, not_tried=[50, 400])
    scale = scale_of(alone(found))
    assert presumed(found, scale) == [(49.5, 118.5, PASSES), (120.5, 400.5, FAILS)]
    assert presumed(found.model_copy(update={"conclusion": "inconclusive"}), scale) == []


def test_the_sum_is_read_back_from_its_text():
    terms = ((497, "prompt"), (3, "generated before the last"))
    written = Sum(Rule.KV_POOL, terms, 499, "the {} tokens for each of 2 requests (9 blocks of 16, one reserved)")
    found = edge(497, matches=str(written))
    bar = failing_bar(found)
    assert (bar.terms, bar.limit, passing_bar(found, bar).total) == (terms, 499, 499)


def test_no_passing_sum_is_made_up_where_several_terms_grow_with_the_axis():
    found = edge(
        8, axis="num_speculative_tokens", matches="1 decoding + 8 speculative + 8 for drafting > the 16 tokens"
    )
    assert passing_bar(found, failing_bar(found)) is None


def test_a_boundary_shows_its_limit_its_acceptance_and_why_it_stands_short(panels):
    found = edge(497, {256: (1, 0)}, matches=OVERRUN, not_tried=[1024])
    rows = [
        row.model_copy(update={"measures": Measures(acceptance_rate=0.4 if row.passes else None)})
        for row in found.tested
    ]
    axis, acceptance, sums = panels(alone(found.model_copy(update={"tested": rows})))
    assert texts(axis) == {"496 passes", "497 fails", "limit 512", "not tried"}
    assert acceptance.lines[0].get_xydata().tolist()[:2] == [[256, 40], [496, 40]]
    assert {"496 prompt", "15 speculative", "512: fits", "513: 1 too many"} <= texts(sums)


def test_scattered_failures_are_named(panels):
    counts = {10: (1, 0), 16: (0, 2), 20: (1, 0), 30: (0, 2), 32: (0, 2)}
    (axis,) = panels(alone(finding(counts, conclusion="scattered", failing_ranges=[(16, 16), (30, 32)])))
    assert texts(axis) == {"16", "30 to 32"}


@pytest.mark.charts
def test_a_matrix_has_a_row_for_each_variant(rig, panels):
    result = rig.run("caching and prompt >= 120", matrix={"prefix_caching": [True, False]})
    assert imread(rig.out / "chart.png").shape[1] > 900
    (axis,) = panels(result)
    assert [label.get_text() for label in axis.get_yticklabels()] == ["prefix_caching=true", "prefix_caching=false"]
    assert [line.get_xydata().tolist() for line in axis.lines if line.get_marker() == "X"] == [[[120, 0]]]
    assert texts(axis) == {"119 passes", "120 fails", "IndexError", "no failure"}


def test_the_page_has_each_variants_probes_in_order():
    result = harness.load_result(SAVED / "matrix")
    failing, passing = search_order(result)
    assert [step.probe for step in (*failing, *passing)] == [probe for probe in result.probe_log if not probe.aside]
    assert ({step.mark for step in failing}, {step.mark for step in passing}) == ({PASSES, FAILS}, {PASSES})
    assert sorted(failing, key=lambda step: step.percent) == sorted(failing, key=lambda step: step.probe.value)
    assert harness.render(result, "html").count("<i style=") == len(failing) + len(passing)


def test_acceptance_is_not_drawn_where_none_was_measured(panels):
    found = finding({100: (1, 0), 200: (0, 1), 300: (1, 0)})
    measured = {"measures": Measures(acceptance_rate=0.5)}
    rows = [row.model_copy(update=measured) if row.passes else row for row in found.tested]
    (line,) = panels(alone(found.model_copy(update={"tested": rows})))[1].lines
    assert [str(percent) for percent in line.get_ydata()] == ["50.0", "nan", "50.0"]
