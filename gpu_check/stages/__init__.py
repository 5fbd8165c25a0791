"""The checks, a file for each stage. A rehearsal on "cpu" runs the same lines wherever it can."""
