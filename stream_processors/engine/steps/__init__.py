"""Stage 3: cut operations into steps, match collectives across ranks, and reduce them to figures."""
