"""The same figures from device times that arrive beside enqueue times."""
