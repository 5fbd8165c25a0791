"""Pretrained models that are written in this library."""
