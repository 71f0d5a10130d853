"""Memory that keeps growing, or has no headroom."""
