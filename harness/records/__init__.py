"""What a run saves, and the state, findings and result that are rebuilt from it."""
