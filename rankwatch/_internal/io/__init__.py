"""Reading files: their text, their tables, and which reader takes each."""
