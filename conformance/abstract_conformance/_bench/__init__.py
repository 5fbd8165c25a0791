"""`abstract-api bench`: how quick a backend is beside numpy, and what would make it quicker."""
