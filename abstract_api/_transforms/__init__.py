"""Transforms: contexts that wrap a parent to differentiate or to trace a function."""
