"""Hunts for failures that nobody has reported.

`options.py` and `edges.py` say what can be sent, `space.py` which combinations there are to cover, and `generator.py`
in what order. `hunter.py` sends them. `triage.py` turns a failure into a scenario, and `triggers.py` keeps it out from
then on. `command.py` is the command.
"""
