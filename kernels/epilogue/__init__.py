"""How every kernel ends: an expression, one conversion, one store."""
