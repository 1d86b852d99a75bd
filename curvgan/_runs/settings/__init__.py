"""A run's settings and their limits."""
