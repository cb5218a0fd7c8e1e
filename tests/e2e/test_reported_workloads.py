"""The traffic of 42 public reports, each as a scenario's blocks. The lengths and times are cut down to test size."""

import csv
import os
import sys
from pathlib import Path

import pytest

from tests.support import DRAFT

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
JSON = {"api": "chat", "extra_body": {"response_format": {"type": "json_object"}}}
LOGPROBS = {"stream": False, "extra_body": {"prompt_logprobs": 1}}
SEND = (
    "import os, urllib.request as u; u.urlopen(os.environ['OPENAI_BASE_URL'] + '/completions', b'{\"prompt\": \"x\"}')"
)
WARM = {"steps": [{"requests": 3, "concurrency": 1}, {"duration": 0.1, "concurrency": 4}]}

WORKLOADS = {
    "57941 57964 48894 52339 49922 97": {"request": {"prompt_tokens": 4000}},
    "42084 41190": {"request": HELLO},
    "46307 25647 50708 106": {},  # they die at boot
    "321": {"workload": {"idle": 0.1}},
    "55279 25907": {"workload": {"requests": 21}, "request": {"temperature": 1}},
    "40756 34948": {"workload": {"concurrency": 5}, "request": {"max_tokens": 1200}},
    "37035 16 44889 41725 40926": {"workload": {"duration": 0.1, "concurrency": 3}, "request": {"api": "chat"}},
    "36917": {"workload": {"mix": [{"concurrency": 3}, {"max_tokens": 8092}]}},
    "34845": {"workload": {"mix": [{"concurrency": 3}, {"idle": 0.05, "prompt_tokens": 1025}]}},
    "34989": {"workload": {"script": [sys.executable, "-c", SEND]}},
    "49918": {"request": {"prompt_tokens": 16}, "checks": {"control": True}},
    "13": {
        "request": {"text": "natural", "ask": "Copy the text."},
        "checks": {"degenerate": True, "min_acceptance": 0.2},
    },
    "53488 34643": {"request": LOGPROBS},
    "38602": {"request": {"extra_body": {"logprobs": 1}}},
    "52873 1052": {"request": {"turns": 3}, "checks": {"min_acceptance": 0.2}},
    "308 37917": {"request": {"turns": 3}, "workload": {"duration": 0.1, "concurrency": 6}},
    "53142": {"request": {"repeat_prompt": True}, "workload": {"requests": 2}},
    "47930": {"request": {"shared_prefix": 80}, "workload": {"requests": 3}, "checks": {"min_acceptance": 0.2}},
    "27571 13673": {"workload": {"requests": 5, "rate": 100}},
    "54317": {"request": JSON | {"shared_prefix": 40, "prefixes": 3, "temperature": 1}, "workload": WARM},
    "27969": {"request": JSON, "workload": {"concurrency": 30}},
    "6252": {"request": {"repeat_prompt": True}, "workload": {"concurrency": 10}},
    "3688": {"request": {"hang_up_after": 1}, "env": {"STANDIN_DECODE": "500"}},
}


@pytest.mark.parametrize("reports", WORKLOADS)
def test_the_workload_of_a_report_is_sent(rig, reports):
    assert rig.find(server=DRAFT, ladder=None, repeats=1, **WORKLOADS[reports]).conclusion == "no-failure"


@pytest.mark.skipif("CRASHLADDER_CORPUS" not in os.environ, reason="the reports are kept outside the repository")
def test_every_report_has_one():
    with Path(os.environ["CRASHLADDER_CORPUS"], "reports.tsv").open() as file:
        numbers = [row["url"].rpartition("/")[2] for row in csv.DictReader(file, delimiter="\t")]
    assert sorted(numbers) == sorted(" ".join(WORKLOADS).split())
