"""`Module`, and how one is taken apart as a tree."""
