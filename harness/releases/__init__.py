"""What crashladder knows of vLLM, release by release. No other package compares versions of vLLM."""
