"""The code generator for CPUs: a trace becomes one C++ file, which builds in seconds.

Arithmetic, sums, copies and our own kernels run from C++, in one planned block of memory, the *arena*. Every other
operator is PyTorch's, and is called from Python between them.
"""
