"""`crashladder verify`: whether a change fixes the failures of a run."""
