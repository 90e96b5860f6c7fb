"""Backward passes that are not a forward kernel in disguise. All are gathers, so their sums have a fixed order."""
