"""The requests of a probe: what they contain, when they are sent, and how their output is checked.

`repro.sh` carries a copy of this package, flattened into one script. So the package uses only the standard library of
Python 3.9 and works on plain data. Its top-level names are unique across its modules, which import one another's names
with `from`.
"""

from typing import Any

Data = dict[str, Any]  # a JSON object
