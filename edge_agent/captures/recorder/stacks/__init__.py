"""Python stacks, from py-spy or from the probe."""
