"""Kernels of our own for a CPU, in C++, and for convolutions the choice between them and PyTorch's."""
