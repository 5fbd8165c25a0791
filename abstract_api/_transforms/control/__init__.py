"""The ops that hold functions: calls, branches, loops, `remat` and `custom_vjp`."""
