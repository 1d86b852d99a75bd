"""Finds out whether the backward of each custom autograd Function is a true derivative.

``applying`` and ``bound`` notice each call. ``judging`` compares the backward with finite differences, and
``verdicts`` remembers the outcome. ``guessing`` reconstructs a call for a node whose own call was not seen.
"""
