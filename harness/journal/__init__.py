"""The journal of a run: writing it, reading it back, and the state and the findings that follow from it."""
