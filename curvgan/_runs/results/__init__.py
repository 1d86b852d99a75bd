"""A run that has been trained: its samples, its scores and its curvature."""
