"""Plans for reductions, and for softmax and the norms, which are built on them."""
