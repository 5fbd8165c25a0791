"""The cases: expressions, their inputs, and results that come from no backend."""
