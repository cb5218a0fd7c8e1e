"""The requests of a probe: what they say, when they are sent, and what their output must be.

`repro.sh` carries a copy of this package, flattened into one script. So it uses only the standard library of
Python 3.9, works on plain data, and imports from itself by name.
"""
