"""The backends that differentiate a recording of the gradient: ``func`` and ``finite-difference``."""
