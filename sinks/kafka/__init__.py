"""The topics of results."""
