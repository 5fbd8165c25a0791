"""Writing a schedule out as code."""
