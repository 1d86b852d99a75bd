"""Runs the graphs that a capture collects, and keeps what is known about each.

A warm call goes straight through ``invocation``, ``compiled_graph``, ``execution`` and ``outputs``. Its backward pass
comes back through ``backward`` to that same execution.
"""
