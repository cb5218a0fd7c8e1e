"""One server over several nodes. crashladder runs on the first, and reaches the others with `ssh` or `srun`."""
