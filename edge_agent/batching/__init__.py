"""From the collectors' readings to batches."""
