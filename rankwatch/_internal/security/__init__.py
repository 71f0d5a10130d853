"""Secrets, TLS, and who may do what. `SECURITY.md` has the model."""
