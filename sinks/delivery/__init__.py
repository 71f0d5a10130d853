"""Getting results to a sink that may be slow or down."""
