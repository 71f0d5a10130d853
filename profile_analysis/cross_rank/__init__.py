"""Analysis across the ranks of one job."""
