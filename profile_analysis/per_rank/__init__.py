"""Analysis of one rank's trace."""
