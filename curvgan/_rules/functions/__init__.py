"""The user's custom autograd Functions: whether each backward is a true derivative.

``applying`` and ``bound`` see each call, ``verdicts`` remembers what ``trial`` has found out by finite differences,
and ``guessing`` makes up a call for a node whose own was not seen.
"""
