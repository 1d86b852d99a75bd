"""Players, games and their linearizations."""
