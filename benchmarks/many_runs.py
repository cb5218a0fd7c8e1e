"""How long `history` takes over a year of nights: 365 copies of ten runs, each with its own date and build."""

import json
import subprocess
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tests.support import CRASHLADDER, ROOT


def main() -> None:
    result = json.loads((ROOT / "results" / "example" / "result.json").read_text())
    with tempfile.TemporaryDirectory() as root:
        for night in range(365):
            result["started"] = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=night)).isoformat()
            result["findings"][0]["resolved"]["vllm"] = f"0.29.0.dev{night}"
            for number in range(10):
                folder = Path(root, f"night-{night}", f"scenario-{number}")
                folder.mkdir(parents=True)
                (folder / "result.json").write_text(json.dumps(result | {"scenario": folder.name}, indent=2))
        began = time.monotonic()
        printed = subprocess.run([*CRASHLADDER, "history", root, "--format", "csv"], capture_output=True, check=True)
        print(f"{len(printed.stdout.splitlines()) - 1} runs in {time.monotonic() - began:.1f} s, the whole command")


if __name__ == "__main__":
    main()
