"""Turns the spans of model servers into figures for each service and stage."""
