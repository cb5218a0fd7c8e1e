"""`report --format pytest`: a regression test for vLLM's own repository."""
