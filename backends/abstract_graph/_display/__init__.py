"""Showing a function: as text, as DOT, and as a picture."""
