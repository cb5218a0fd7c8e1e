"""Executes probes: gets a server for each, journals it, keeps to the run's limits, and resumes."""
