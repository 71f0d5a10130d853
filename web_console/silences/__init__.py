"""Silences. The console stores them, and the engine applies them."""
