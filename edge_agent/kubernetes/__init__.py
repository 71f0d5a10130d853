"""Reads this node's pods from the API server: who owns each pod, and how it asks to be profiled."""
