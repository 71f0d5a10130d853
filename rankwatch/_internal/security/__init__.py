"""Secrets, TLS, and who may do what. `docs/security.md` has the model."""
