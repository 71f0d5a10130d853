"""Network plumbing that several parts share."""
