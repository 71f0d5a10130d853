"""Taking OTLP spans and metrics from model servers."""
