"""NumPy's and torch's functions beyond the standard: plain Python over ops, loaded when used."""
