"""Questions about a failure once it has been found. Their probes are journalled, and are no evidence for a search."""
