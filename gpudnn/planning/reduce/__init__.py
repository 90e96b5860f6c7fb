"""Plans for reductions, and for what is built on them."""
