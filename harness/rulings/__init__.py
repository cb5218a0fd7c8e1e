"""Pure rulings on what was seen: is it fixed, is it known, was it all tested, and which exit status does it earn?

Each is a claim that needs evidence. Without that, the answer is "not shown", with a `Reason` for the report to word.
"""
