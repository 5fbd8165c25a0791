"""The kernels of the primitives and of the capabilities."""
