"""Array helpers and the checkpoint format, which all stages use."""
