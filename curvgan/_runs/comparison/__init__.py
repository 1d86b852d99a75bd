"""Trains several methods over a grid of options and seeds, at equal cost."""
