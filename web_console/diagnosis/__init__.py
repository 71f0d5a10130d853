"""Automatic diagnosis: takes a capture for an anomaly, and finds the root cause in it."""
