"""Taking OTLP spans and metrics from inference servers."""
