"""What each release of vLLM accepts: its flags, speculative keys and methods, and some of its model classes.

`vllm_releases.txt` has a paragraph for each release, with the names that it added (+) and removed (-). The names are
read from vLLM's source, which is never imported. To add the newest release, unzip its wheel and run:

    python -m tests.scenario.vllm_releases VERSION FOLDER/vllm
"""

import re
import sys
import textwrap
from pathlib import Path

FILE = Path(__file__).with_suffix(".txt")
FIELD = r"(?m)^    (\w+): "
CLASSES = r'"((?:DFlash|Medusa|Muse|Qwen[23](?:_5)?(?:Moe)?(?:For|MTP))\w*)":'


def releases():
    """Return the names that each release has, oldest first."""
    found, names = {}, set()
    for paragraph in FILE.read_text().split("\n\n")[:-1]:
        version, *changes = paragraph.split()
        found[version] = names = names ^ {change[1:] for change in changes}
    return found


def names_in(source):
    frontend = "".join(file.read_text() for file in source.glob("entrypoints/**/cli_args.py"))
    flags = re.findall(r'"--([\w-]+)"', frontend + (source / "engine/arg_utils.py").read_text())
    flags += [field.replace("_", "-") for field in re.findall(FIELD, frontend)]
    methods, _, config = (source / "config/speculative.py").read_text().partition("\nclass SpeculativeConfig")
    literals = " ".join(re.findall(r"(?ms)^(?:\w+Types|SpeculativeMethod) = Literal\[(.*?)\]", methods))
    return {
        *flags,
        *(f"key:{key}" for key in re.findall(FIELD, config)),
        *(f"method:{method}" for method in re.findall(r'"(\w+)"', literals)),
        *(f"class:{name}" for name in re.findall(CLASSES, (source / "model_executor/models/registry.py").read_text())),
    }


def add(version, source):
    before, now = [set(), *releases().values()][-1], names_in(source)
    changes = " ".join([*(f"+{name}" for name in sorted(now - before)), *(f"-{name}" for name in sorted(before - now))])
    with FILE.open("a") as file:
        file.write(f"{version}\n{textwrap.fill(changes, 120, break_on_hyphens=False)}\n\n")


if __name__ == "__main__":
    add(sys.argv[1], Path(sys.argv[2]))
