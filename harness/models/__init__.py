"""Model checkpoints: fetching them, their limits, copies with a changed config, and tiny ones for the demo."""
