"""Ranks that die while their job is running."""
