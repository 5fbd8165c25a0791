"""Reading and writing parts of a tensor, by slices, indices and masks."""
