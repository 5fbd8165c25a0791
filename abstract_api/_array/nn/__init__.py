"""The composite ops behind `ab.nn` and `ab.optim`."""
