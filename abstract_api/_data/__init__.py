"""Feeding batches of data to a training loop."""
