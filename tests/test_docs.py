"""The manual's generated page is current, and every link to a page or a heading leads somewhere."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from docs import generate
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
# Outside Markdown, a page is named by its path from the top of the repository.
MENTION = re.compile(r"(?<![\w/.-])(?:docs/[\w-]+|benchmarks/README|README|CHANGELOG)\.md(?:#[\w-]+)?")


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def links_in(page):
    inline = [child for token in tokens_of(page) for child in token.children or ()]
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in inline]
    return [target for target in targets if target and "://" not in target]


def anchors_of(page):
    """Return the anchor that GitHub gives each heading."""
    tokens = tokens_of(page)
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, source, folder):
    path, _, anchor = link.partition("#")
    target = folder / path if path else source
    return target.exists() and (not anchor or anchor in anchors_of(target))


def test_the_generated_page_is_current():
    assert generate.PAGE.read_text() == generate.page(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_of_a_page_resolves(page):
    assert [link for link in links_in(page) if not resolves(link, page, page.parent)] == []


def test_every_page_that_the_source_or_a_scenario_names_exists():
    files = [*ROOT.glob("scenarios/*.yaml"), *ROOT.glob("harness/**/*.py"), *ROOT.glob("harness/**/*.j2")]
    mentions = [(file, link) for file in files for link in MENTION.findall(file.read_text())]
    assert mentions
    assert [(file, link) for file, link in mentions if not resolves(link, file, ROOT)] == []


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links_in(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    page = Path(tmp_path, "page.md")
    page.write_text("## Use `--set`\n\n| A |\n|---|\n| [a](#use---set) [b](#gone) [c](gone.md) |\n")
    assert [resolves(link, page, tmp_path) for link in links_in(page)] == [True, False, False]
