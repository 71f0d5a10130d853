"""Turns the spans of inference servers into figures for each service and stage."""
