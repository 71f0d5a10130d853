"""What the API server says of this node's pods: who owns each, and how it wants to be profiled."""
