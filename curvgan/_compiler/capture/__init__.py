"""From Python to a graph. The Python runs at every call, so nothing in it can go stale.

Each PyTorch call returns a placeholder, which has a shape and no values, and is looked up in a tree of the calls seen
before. When a value is needed, or the function returns, the calls that wait run as one graph.
"""
