"""Graph files. docs/graphs.md defines the format."""
