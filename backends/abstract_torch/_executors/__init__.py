"""The executors: CUDA graphs and torch.compile."""
