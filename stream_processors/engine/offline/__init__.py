"""Run the same stages on a recording, for `replay` and `analyze`."""
