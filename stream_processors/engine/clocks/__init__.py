"""Stage 2: put every node's times on one clock."""
