"""The compiler. ``docs/compiler.md`` follows a small loss through it.

Its folders are its stages, in this order:

- ``capture`` runs the user's Python, and collects the PyTorch calls that it makes as a *graph*.
- ``passes`` turns a graph and the derivatives that are asked of it into one pure trace. A *pass* is one such change.
- ``codegen`` turns that trace into code.
- ``runtime`` verifies the code, keeps it as a *plan*, and runs it.
- ``autograd`` hands its results to PyTorch's engine, and answers the backward passes that reach them.

Two folders serve all stages: ``ir`` has the records that they share, and ``eager`` makes a graph's calls uncompiled.

A plan runs in *phases*. The first holds the forward pass and all else that no vector enters. Each derivative that takes
vectors has a phase of its own. A *rehearsal* is a graph run eagerly, as it is before it has a plan.
"""
