"""A run's settings, their limits, and the names that messages give them."""
