"""Rules that make second derivatives cheaper."""
