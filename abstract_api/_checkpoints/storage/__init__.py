"""Where a checkpoint's files are: on this machine, or at a URL."""
