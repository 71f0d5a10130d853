"""Memory that keeps growing."""
