"""A ``cuda`` device in the host's memory, for a CPU build of PyTorch. docs/gpu.md says what it can and cannot show.

The dispatch keys, autograd's device threads, CUDA's autocast and the choice of cuDNN's operators are PyTorch's own. The
kernels are the CPU's. Importing the module ``installed`` sets it up, and must come before ``import torch``.
"""

import sys


def is_installed():
    return f"{__name__}.installed" in sys.modules
