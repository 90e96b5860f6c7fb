"""What users call: the functions and the primitive classes, both thin shells around an `Op`."""
