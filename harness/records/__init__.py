"""Every type that is saved: the events of a journal, and the results."""
