"""Graph files. docs/guide/graphs.md defines the format."""
