"""One of Inductor's kernels as a plain Triton function. As a program, this builds each file in a folder for sm_90."""

import importlib.util
import re
import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget


def load(path):
    """Triton reads a function's source from its file."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def without_tuning(source):
    """Inductor's decorator, which would time block sizes on the device, only notes its arguments."""
    source = source.replace("triton_helpers.set_driver_to_gpu()", "")
    noting = "noted = lambda **notes: lambda function: (function, notes)\n@noted("
    return re.sub(r"@triton_heuristics\.\w+\(", noting, source, count=1)


class Kernel:
    def __init__(self, path):
        self.module = load(path)
        (name,) = re.findall(r"^def (triton_\w+)\(", path.read_text(), re.MULTILINE)
        self.function, self._notes = getattr(self.module, name)
        self._signature = self._notes["triton_meta"]["signature"]

    def _blocks(self, most):
        hints = self._notes["size_hints"]
        names = [name for name in self._signature if name.endswith("BLOCK")]
        return {name: min(most, hints[name.removesuffix("BLOCK").lower()]) for name in names}

    def run(self, *arguments, stream):
        """As the generated code calls it."""
        # The interpreter's time goes by the count of blocks, and hardly by their size.
        blocks = self._blocks(most=512 if len(self._notes["size_hints"]) > 1 else 16384)
        values = dict(zip(self._signature, arguments, strict=False))
        axes = [axis for axis in "xyz" if f"{axis}numel" in values]
        grid = [triton.cdiv(values[f"{axis}numel"], blocks.get(f"{axis.upper()}BLOCK", 1)) for axis in axes]
        self.function[tuple(grid)](*arguments, **blocks)

    def built(self):
        constants = self._notes["triton_meta"]["constants"] | self._blocks(most=16)
        source = triton.compiler.ASTSource(self.function, self._signature, constants)
        return triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


if __name__ == "__main__":
    for path in Path(sys.argv[1]).glob("kernel_*.py"):
        path.with_suffix(".cubin").write_bytes(Kernel(path).built())
