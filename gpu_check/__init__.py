"""The whole check of the torch backend on a GPU, in one command. docs/guide/gpu.md describes it.

Only the modules in `stages` import more than the standard library, and only workers import those.
"""
