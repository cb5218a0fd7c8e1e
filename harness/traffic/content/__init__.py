"""The kinds of content that `request.text` can name. Any other value of it is a file.

A new kind is a file here with a `CONTENT`, and its name in the list below.
"""

from harness.traffic.content.content import Content
from harness.traffic.table import registered

CONTENTS: dict[str, Content] = registered(__name__, "CONTENT", ["synthetic", "natural", "repeated"])
