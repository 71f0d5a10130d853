"""Turns the collectors' readings into batches."""
