"""The commands. Only this package connects the parts. It is private, and may change in any release."""
