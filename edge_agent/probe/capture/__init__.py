"""What the probe records during a capture."""
