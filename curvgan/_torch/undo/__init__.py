"""What running the user's code changes, and the ways to take that back."""
