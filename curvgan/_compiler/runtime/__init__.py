"""Runs the graphs that a capture collects, and keeps what is known about each.

A warm call goes straight through ``compiled_graph`` and ``execution``. Its backward pass comes back, from the
compiler's folder ``autograd``, to that same execution.
"""
