"""A module for each primitive: it checks the problem, picks an implementation, and compiles it."""
