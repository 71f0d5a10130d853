"""Readers of the files that profilers write. `inputs.READERS` lists them."""
