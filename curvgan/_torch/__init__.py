"""All that reaches into PyTorch: its private API, patches, interception, global switches and undoing."""
