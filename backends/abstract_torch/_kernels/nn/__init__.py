"""The fused kernels for the composites of `ab.nn`."""
