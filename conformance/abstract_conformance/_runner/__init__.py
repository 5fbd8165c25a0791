"""The command and the pytest class, which choose checks, run them and report."""
