"""Makes vLLM's CPU build take the paths that it takes on a GPU.

It takes back what the CPU build turns off or replaces, and imitates the device. The scheduler, the choice of a graph,
the kernels' sources and the handling of tokens stay vLLM's own.
"""

RELEASES = ("0.20.0", "0.29.0")  # of the CPU build, whose code it is written for
CANNOT = "gpu_paths cannot imitate a GPU here"  # how its errors begin
