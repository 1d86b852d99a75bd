"""Derivative rules, and the scope that routes PyTorch's functions to them."""
