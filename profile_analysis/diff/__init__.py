"""What changed between two runs, for `rankwatch diff`."""
