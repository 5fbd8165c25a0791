"""The bottom layer: the four interfaces, the op record, dtypes, dimensions and specs."""
