"""Checkpoints: trees of tensors in safetensors files, on disk or at a URL."""
