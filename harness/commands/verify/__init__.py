"""Gathers the evidence on a fix, which `rulings/fix.py` then rules on.

`probes.py` makes the probes, `tester.py` sends them and keeps the evidence, and `around.py` chooses those that can show
a false fix. `command.py` and `finding.py` do that for `crashladder verify`, and `gone.py` for a run that finds a
failure gone.
"""
