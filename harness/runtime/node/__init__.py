"""One machine: its GPUs, memory, ports and processes."""
