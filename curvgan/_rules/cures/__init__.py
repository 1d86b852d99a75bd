"""Derivatives that stock PyTorch lacks or gets wrong."""
