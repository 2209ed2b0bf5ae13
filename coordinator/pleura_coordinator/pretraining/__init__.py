"""The starting weights, from phantoms alone."""
