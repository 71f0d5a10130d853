"""What the console, the gateways and the agents agree on about a capture."""
