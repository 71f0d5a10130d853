"""The two small native libraries, and how they are loaded."""
