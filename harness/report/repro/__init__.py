"""`repro.sh`, the script that repeats a failure without crashladder."""
