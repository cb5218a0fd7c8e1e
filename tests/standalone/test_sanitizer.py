"""How the sanitizer gets into a Python process. tests/real/ has its checks, which need PyTorch."""

import subprocess
import sys
from pathlib import Path

from harness.standalone import inside

LOGITS = "packages/vllm/model_executor/layers/logits_processor.py"
TROUBLES = "from crashladder_inside.sanitizer.seen import SEEN; print(*SEEN.take()['troubles'])"


def printed(program, files):
    own = {f"sanitizer/{name}": text for name, text in inside.files(["sanitizer"]).items()}
    for name, text in (own | files).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    env = {"PYTHONPATH": f"{Path('sanitizer').absolute()}:{Path('packages').absolute()}"}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True)
    return (done.stdout + done.stderr).strip()


def test_it_imports_nothing_heavy_and_nothing_of_crashladder():
    assert printed("import sys; print({'harness', 'numpy', 'asyncio'} & set(sys.modules))", {}) == "set()"


def test_the_sitecustomize_of_an_image_still_runs():
    assert printed("pass", {"packages/sitecustomize.py": "print('theirs')"}) == "theirs"


def test_a_function_that_has_gone_is_a_trouble_and_no_error():
    said = printed(f"import vllm.model_executor.layers.logits_processor; {TROUBLES}", {LOGITS: ""})
    assert said.startswith("it cannot attach to vllm.model_executor.layers.logits_processor")


def test_a_check_that_breaks_is_a_trouble_and_vllm_gets_its_result():
    program = (
        "from crashladder_inside.sanitizer.seen import SEEN; SEEN.is_on = True\n"
        "from vllm.model_executor.layers.logits_processor import LogitsProcessor\n"
        f"print(LogitsProcessor().forward()); {TROUBLES}"
    )
    said = printed(program, {LOGITS: "class LogitsProcessor:\n    def forward(self): return 'no tensor'"})
    assert said.startswith("no tensor\nit cannot check LogitsProcessor.forward")
