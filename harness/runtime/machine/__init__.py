"""This machine: its GPUs, memory and ports."""
