"""The user's own models and methods: how they are loaded, and whether they have changed."""
