"""The search for a boundary: the probes so far go in, and the next probe or a verdict comes out.

It has no I/O, no clock and no state. `docs/search.md` states the model. Read it in this order:

    probes.py     what the search asks for, and what it is told
    strategy.py   the order of the phases
    axes/         what a value costs, when it needs a fresh server, and which values are worth trying
    goal.py       how much the user asked for
    evidence/     which passes and failures count
    phases/       find, narrow and confirm, which choose the probes with the help of `hints.py` and `prices.py`
    explore.py    the same phases on a server that recovers, which give only hints
    confidence/   how likely each answer is
    verdicts.py   the answer

`ahead/` guesses what comes next, and never changes an answer. `chance.py` and `shrink.py` serve `verify` and `reduce`.
"""
