"""`report.html`: one page with the chart, the tables, the boots and the logs. It loads no other file."""

import base64
import re

from markupsafe import Markup, escape

from harness.base.text import show_duration, show_settings
from harness.report import facts, matrix, reduced, tables, wording
from harness.report.markup import showable
from harness.report.remarks import remarks
from harness.report.repro.script import render_repro
from harness.report.search_order import MOST_STEPS, search_order
from harness.report.templating import TEMPLATES
from harness.report.view import PublicResult

_OPEN, _CLOSE = "\x01", "\x02"  # no quoted text can hold these


def _quote(text: str) -> str:
    """Mark text from a log or a scenario, so that it becomes a <code> element after escaping."""
    return f"{_OPEN}{showable(text)}{_CLOSE}" if text else ""


def render_page(result: PublicResult, chart: bytes) -> str:
    """Return `report.html`, with the PNG `chart` embedded."""

    def rich(sentence: str) -> Markup:
        """Return a sentence as escaped HTML, with a <code> element for each part that `_quote` has marked."""
        return Markup(re.sub(f"{_OPEN}(.*?){_CLOSE}", r"<code>\1</code>", str(escape(sentence)), flags=re.S))

    return TEMPLATES.get_template("report.html.j2").render(
        result=result,
        chart=base64.b64encode(chart).decode(),
        repro=render_repro(result) if any(result.cases) else "",
        percent=lambda seconds: f"{100 * seconds / max(result.wall_seconds, 0.1):.2f}%",
        steps=search_order(result),
        most_steps=MOST_STEPS,
        facts=facts,
        matrix=matrix,
        tables=tables,
        reduced=reduced,
        wording=wording,
        show_settings=show_settings,
        show_duration=show_duration,
        remarks=remarks,
        quote=_quote,
        plain=showable,
        rich=rich,
    )
