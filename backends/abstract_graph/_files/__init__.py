"""Graph files. docs/reference/file-formats.md defines the format."""
