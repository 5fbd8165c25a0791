"""Tools for checking model code."""
