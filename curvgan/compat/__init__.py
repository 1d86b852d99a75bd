"""Other packages' interfaces, on curvgan's products."""

from curvgan.compat import CGDs

__all__ = ["CGDs"]
