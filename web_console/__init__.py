"""The console: the HTTP API and the pages. Private: it may change in any release."""
