"""Writing to tensors in place, and copying them to a GPU."""
