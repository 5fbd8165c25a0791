"""Training steps and their parts, on one device."""
