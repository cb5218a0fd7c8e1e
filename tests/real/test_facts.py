"""The facts that are derived from a release's source, against that release's own parser and source archive."""

import subprocess

import pytest

from harness.releases import derive, drift, facts
from harness.releases.__main__ import download
from harness.releases.source import Source

pytestmark = pytest.mark.real

LIST_FLAGS = """
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
print(*ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())._option_string_actions)
"""


def test_the_spellings_are_exactly_those_of_the_real_parser(cpu):
    env = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1"}
    done = subprocess.run([cpu / "venv/bin/python", "-c", LIST_FLAGS], env=env, capture_output=True, text=True)
    real = {word[2:] for word in done.stdout.splitlines()[-1].split() if word.startswith("--")}
    assert real - {"help"} == facts.shipped()["0.29.0"].spellings


def test_the_newest_facts_are_those_of_its_source_which_has_all_that_is_relied_on(tmp_path):
    source = Source.at(download(facts.newest().release, tmp_path))
    assert derive.facts_in(source) == facts.newest()
    assert [each for each in drift.gone_in(source, facts.newest()) if each.is_news] == []
