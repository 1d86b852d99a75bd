"""Training runs: their settings, data, loop and folder."""
