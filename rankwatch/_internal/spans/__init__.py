"""Traces of inference servers: parsing OTLP, building span trees, and figures that can be merged."""
