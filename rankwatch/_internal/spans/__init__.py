"""Requests of inference servers: reading OTLP, arranging traces, and figures that can be merged."""
