"""Every call of PyTorch's private API, with one module for each part of PyTorch.

``tests/torch/test_private_api.py`` pins the behaviour that curvgan relies on. Most private names are looked up only
when they are used, so a release of PyTorch that drops one breaks only the feature that needs it.
"""
