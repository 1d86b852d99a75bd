"""Maps the time and the work of a product to layers."""
