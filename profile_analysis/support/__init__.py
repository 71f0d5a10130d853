"""Helpers that know nothing of profiles: intervals, patterns and names."""
