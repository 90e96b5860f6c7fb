"""Turns an operation into launches for a kind of device: it picks an implementation, and tunes it."""
