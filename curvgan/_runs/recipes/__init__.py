"""The built-in models, data and methods, with their defaults."""
