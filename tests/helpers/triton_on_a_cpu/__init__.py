"""Inductor's code for a GPU, without one: generated on fake tensors, built for sm_90, and run in Triton's interpreter.

It needs PyTorch's CUDA wheel, and ``TRITON_INTERPRET=1`` from before Triton is imported.
"""
