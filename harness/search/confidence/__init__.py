"""How sure an answer is.

`explanations.py` has the model of a fault, `posterior.py` weighs it against the evidence, and `answer.py` picks the
likeliest answer. `rules.py` says when that answer is confirmed.
"""
