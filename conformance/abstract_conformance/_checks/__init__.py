"""Running samples on a backend in each mode, and judging what comes back."""
