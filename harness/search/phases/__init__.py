"""The rules that choose a probe. Each returns one, or None if it needs nothing more. `strategy.py` has their order.

The three phases are `find.py`, `narrow.py` and `confirm.py`. They share the rules in `extent.py` (is there only one
edge?), `luck.py` (did a value pass by luck?), `noisy.py` (a value has both passed and failed) and `cumulative.py` (does
the failure need earlier traffic?). `first.py` spends a boot's first request.
`stop.py` and `witness.py` apply in every phase.
"""
