"""Clients for HTTP, for the console's API and for the gateway's gRPC."""
