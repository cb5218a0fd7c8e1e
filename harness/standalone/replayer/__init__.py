"""The replayer, which sends saved requests for `repro.sh`, a report's command and an exported test.

An export has `replay.py`, and each other file of this folder only if its requests need it. The files are joined as they
are, so their top-level names must differ. crashladder's own sender uses the same code to build a prompt and to read a
reply, so the two cannot differ.
"""
