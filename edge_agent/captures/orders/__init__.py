"""Takes the console's capture orders, runs the recorder for them, and uploads the files."""
