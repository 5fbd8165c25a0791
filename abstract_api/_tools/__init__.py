"""Tools for checking and profiling model code."""
