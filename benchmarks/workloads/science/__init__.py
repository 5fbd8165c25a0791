"""Scientific programs, against `jax.jit`."""
