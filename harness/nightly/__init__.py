"""Many scenarios, night after night: suites, their history, Slurm and the pytest plugin."""
