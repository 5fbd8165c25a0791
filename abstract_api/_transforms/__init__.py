"""Transforms: contexts that wrap a parent to differentiate, batch or trace, and control flow."""
