"""Changes PyTorch's global switches for a while, and always puts them back."""
