"""`report.html`: one page with the chart, the tables, the boots and the logs. It loads no other file."""

import base64
import re

from markupsafe import Markup, escape

from harness.base.text import show_duration, show_settings
from harness.records.result import Result
from harness.report import facts, reduced, tables, wording
from harness.report.markup import showable
from harness.report.remarks import remarks
from harness.report.repro.script import render_repro
from harness.report.search_order import MOST_STEPS, search_order
from harness.report.templating import TEMPLATES

_LOG_BYTES = 4_000_000  # over all boots
_LOG_BYTES_PER_BOOT = 400_000
_OPEN, _CLOSE = "\x01", "\x02"  # no quoted text can hold these


def _quote(text: str) -> str:
    """Mark text from a log or a scenario, so that it becomes a <code> element after escaping."""
    return f"{_OPEN}{showable(text)}{_CLOSE}" if text else ""


def render_page(result: Result, chart: bytes) -> str:
    """Return `report.html`, with the PNG `chart` embedded."""
    mask = facts.mask_for(result)

    def plain(text: str) -> str:
        return mask.text(showable(text))

    def rich(sentence: str) -> Markup:
        return Markup(re.sub(f"{_OPEN}(.*?){_CLOSE}", r"<code>\1</code>", str(escape(mask.text(sentence))), flags=re.S))

    room = min(_LOG_BYTES // max(result.boots, 1), _LOG_BYTES_PER_BOOT)
    return TEMPLATES.get_template("report.html.j2").render(
        result=result,
        chart=base64.b64encode(chart).decode(),
        logs={boot.boot: facts.read_log(result.folder, boot.boot, room) for boot in result.boot_log},
        repro=render_repro(result) if any(result.cases) else "",
        percent=lambda seconds: f"{100 * seconds / max(result.wall_seconds, 0.1):.2f}%",
        steps=search_order(result),
        most_steps=MOST_STEPS,
        facts=facts,
        tables=tables,
        reduced=reduced,
        wording=wording,
        show_settings=show_settings,
        show_duration=show_duration,
        remarks=remarks,
        quote=_quote,
        plain=plain,
        rich=rich,
    )
