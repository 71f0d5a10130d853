"""Finds in a library's machine code where to put uprobes, and what they should read."""
