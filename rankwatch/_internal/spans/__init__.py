"""Traces of model servers: parsing OTLP, building span trees, and figures that can be merged."""
