"""A model in training: its game, its batches, its weights and its other state."""
