"""Executes capture orders, and does the profiling that a workload's mode asks for."""
