"""Clocks, namespaces and deadline threads, which all parts of the agent use."""
