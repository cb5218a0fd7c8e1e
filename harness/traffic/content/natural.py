"""Simple prose, which a model can go on with and a draft can predict."""

from harness.standalone.replayer.texts import prose
from harness.traffic.content.content import Content

CONTENT = Content("natural", text=prose)
