"""Reading tables, and choosing the reader for a file. `replay` and `analyze` share these."""
