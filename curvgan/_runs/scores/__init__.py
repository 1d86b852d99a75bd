"""How close samples are to the data."""
