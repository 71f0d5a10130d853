"""Results as Prometheus series."""
