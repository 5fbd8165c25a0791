"""`jit` and `trace`: recording a Python function as a graph, and calling the result."""
