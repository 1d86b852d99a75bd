"""Runs a loss exactly once, and keeps what is needed to differentiate, replay or undo that run."""
