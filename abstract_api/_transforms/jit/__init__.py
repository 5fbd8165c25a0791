"""`jit` and `trace`: recording a Python function as a graph, and calling the result.

Start at `jit.py`. docs/internals/jit.md follows a call through these modules.
"""
