"""Makes a failing case smaller. `--minimize`, the shrinking of a replay and a hunt's triage use the same parts.

- The passes propose smaller cases: `model.py`, `limits.py`, `traffic.py`, `replay.py` and `settings.py`.
- `reducer.py` chooses the order in which a pass's cases are tried.
- `tester.py` tests one case, and decides on which boots.
- `work.py` lists the passes of `crashladder reduce`, and `command.py` is that command.
"""
