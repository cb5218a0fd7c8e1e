"""Cut configs load in the real transformers, as a changed file and as vLLM's --hf-overrides."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from harness.models.cuts import expert_cuts, layer_cuts, needs_file, position_cut, shape_of
from harness.models.limits import overridden
from tests.models.families import SERVERS

pytestmark = pytest.mark.real


def every_cut():
    for target, draft, method in SERVERS.values():
        for cut in [*layer_cuts(target, draft, method), *expert_cuts(target, draft)[:1]]:
            yield from (pair for pair in [(target, cut.target), (draft, cut.draft)] if pair[1])
        yield from ((config, position_cut(config, 512)) for config in (target, draft) if config)


def test_cut_configs_load(cpu, tmp_path):
    cuts, expected = tmp_path / "cuts", {}
    for number, (config, overrides) in enumerate(every_cut()):
        folder, cut = cuts / f"{config['model_type']}-{number}", overridden(config, overrides)
        files = {"cut/config.json": cut}
        if not needs_file(overrides):
            files |= {"whole/config.json": config, "overrides.json": overrides}
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(json.dumps(content))
        expected[folder.name] = [list(shape_of(cut))] * (1 if needs_file(overrides) else 2)
    env = os.environ | {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_TARGET_DEVICE": "cpu"}
    command = [cpu / "venv/bin/python", Path(__file__).with_name("load_cuts.py"), cuts]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads((cuts / "shapes.json").read_text()) == expected
