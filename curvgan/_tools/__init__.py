"""Tools that examine a game, a step or a machine."""
