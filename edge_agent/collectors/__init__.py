"""The collectors. Each one reads one source of data."""
