"""The console's side of captures: ordering them, storing them, and serving their reports."""
