"""Helpers that do not depend on the data model: intervals, repeating patterns and names."""
