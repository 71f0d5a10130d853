"""The console's SQLite databases."""
