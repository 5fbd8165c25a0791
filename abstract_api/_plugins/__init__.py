"""Finding plugins, and the hooks by which they add backends, ops, kernels and executors."""
