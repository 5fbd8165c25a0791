"""What all transforms are built from."""
