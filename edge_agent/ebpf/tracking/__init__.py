"""Turns one rank's uprobe events into operations, marks and progress."""
