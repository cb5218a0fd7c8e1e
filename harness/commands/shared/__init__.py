"""What several commands use: repeating a known failure, and starting from a saved run."""
