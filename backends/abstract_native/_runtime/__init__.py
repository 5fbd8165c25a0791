"""Compiling assembly, keeping the objects, and calling them."""
