"""The bytes of a checkpoint: safetensors, NumPy's formats, and shards."""
