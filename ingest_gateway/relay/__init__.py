"""Passing the console's orders to agents, and their capture files back."""
