"""Anomalies as messages to a URL."""
