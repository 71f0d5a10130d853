"""The HTTP base of every service, not only the console's: access, errors, paging, health and metrics."""
