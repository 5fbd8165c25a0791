"""Binding the IR's steps to a backend's kernels, and merging them where the backend can."""
