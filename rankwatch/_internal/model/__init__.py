"""The data that several parts must agree on, with its limits and checks."""
