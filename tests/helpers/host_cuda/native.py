"""Builds and loads the device's C++."""

import ctypes
import hashlib
import importlib.util
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

_HERE = Path(__file__).parent
_TORCH = Path(importlib.util.find_spec("torch").origin).parent


def _built():
    sources = sorted([*_HERE.glob("*.cpp"), *_HERE.glob("*.h"), _TORCH / "version.py"])
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + bytes(_TORCH)).hexdigest()
    file = _HERE.parents[1] / ".cache" / "host_cuda" / f"{digest[:16]}.so"
    file.parent.mkdir(parents=True, exist_ok=True)
    command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", _HERE / "library.cpp", f"-I{_TORCH}/include"]
    linking = [f"-L{_TORCH}/lib", f"-Wl,-rpath,{_TORCH}/lib", "-ltorch_cpu", "-lc10"]
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            subprocess.run([*command, *linking, "-o", file.with_suffix(".part")], check=True)
            file.with_suffix(".part").rename(file)
    return file


if "torch" in sys.modules:
    raise ImportError("Import the host device before torch, which looks for CUDA only once.")
if (_TORCH / "lib" / "libtorch_cuda.so").exists():
    raise ImportError("The host device needs a CPU build of torch, and this one has CUDA. Install the CPU build.")

library = ctypes.CDLL(_built())
library.take_log.restype = library.operators_of.restype = library.replay.restype = ctypes.c_char_p
library.begin_capture.restype = ctypes.c_void_p
