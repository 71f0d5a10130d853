"""The capture types and records that the console, the gateways and the agents share."""
