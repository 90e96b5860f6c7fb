"""Convolution and matmul, as matrix products.

A tuned kernel is put together from parts, none of which imports another:

- a *loader* brings one step of an operand to where it is multiplied;
- a *multiply unit* owns the accumulators, and the instruction that adds a step's products to them;
- a *pipeline* is the main loop, which overlaps the two.

A *store* then takes the accumulators through the epilogue. A `setup` module picks the parts, and makes the launch.
"""
