"""Finds a loss that is not finite, or that has spiked and stayed."""
