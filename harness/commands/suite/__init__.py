"""Runs many scenarios, on this machine or as Slurm jobs."""
