"""Adds parts to a service. `gateway`, `processor` and `console` each run some, and `up` runs all."""
