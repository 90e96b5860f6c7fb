"""Arithmetic on one value of any width: elementary functions, conversions, and the ops that post-ops name."""
