"""Spectral norm's vectors for weights other than those that they were iterated on."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from curvgan._torch.private.modules import registries

# PyTorch's two versions, and those that people write, name them weight_u, _u, u or u0, and v likewise.
_VECTOR = re.compile(r"(?P<prefix>.*_)?u(?P<suffix>0?)")


class _Normalised(NamedTuple):
    """A weight, whose axis ``dim`` gives a matrix's rows, and the estimates of its leading singular vectors."""

    weight: Tensor
    dim: int
    left: Tensor
    right: Tensor | None


@torch.no_grad()
def fitting_vectors(module: nn.Module) -> dict[Tensor, Tensor]:
    """Return the exact value, at the present weights, of each spectral norm vector in the module."""
    found = {}
    for layer in _normalised_in(module):
        matrix = layer.weight.movedim(layer.dim, 0).flatten(1).cpu().double()
        if not matrix.isfinite().all() or not matrix.any():
            continue
        is_wide = matrix.shape[0] <= matrix.shape[1]
        leading = torch.linalg.eigh(matrix @ matrix.T if is_wide else matrix.T @ matrix).eigenvectors[:, -1]
        left = leading if is_wide else F.normalize(matrix @ leading, dim=0)
        left = left * left[left.abs().argmax()].sign()  # This makes the sign the same on every machine.
        found[layer.left] = left.view_as(layer.left).to(layer.left)
        if layer.right is not None:
            found[layer.right] = F.normalize(matrix.T @ left, dim=0).view_as(layer.right).to(layer.right)
    return found


def _normalised_in(root: nn.Module) -> Iterator[_Normalised]:
    for module in root.modules():
        weights = {name: p for name, p in module.named_parameters(recurse=False) if p.dim() > 1 and min(p.shape) > 0}
        if isinstance(module, ParametrizationList) and "original" in weights:
            steps = list(module)
            for place, step in enumerate(steps):
                if any(map(_VECTOR.fullmatch, _constants_of(step))):
                    weight: Tensor = weights["original"]
                    for earlier in steps[:place]:
                        weight = earlier(weight)
                    yield from _paired(step, {"weight": weight})
        else:
            yield from _paired(module, weights)


def _constants_of(module: nn.Module) -> dict[str, Tensor]:
    frozen = {name: p for name, p in module.named_parameters(recurse=False) if not p.requires_grad}
    return frozen | dict(module.named_buffers(recurse=False))


def _paired(module: nn.Module, weights: dict[str, Tensor] | dict[str, nn.Parameter]) -> Iterator[_Normalised]:
    constants = _constants_of(module)
    for name, left in constants.items():
        match = _VECTOR.fullmatch(name)
        if match is None or not left.is_floating_point() or abs(float(left.norm()) - 1) > 0.02:
            continue
        prefix = match["prefix"] or ""
        own = [key for key in weights if key not in constants or key in (f"{prefix}orig", f"{prefix}bar")]
        own = [key for key in own if key.startswith(prefix)] or own
        right = constants.get(f"{prefix}v{match['suffix']}")
        if len(own) != 1:
            continue
        weight = weights[own[0]]
        if (dim := _axis_of_rows(module, prefix, weight, left.numel())) is not None:
            fits = right is not None and right.numel() * left.numel() == weight.numel()
            yield _Normalised(weight, dim, left, right if fits else None)


def _axis_of_rows(module: nn.Module, prefix: str, weight: Tensor, rows: int) -> int | None:
    """Return the weight's axis that gives the matrix's rows: the one that the module or its hook names, or else the
    first of that length.
    """
    hooks = registries([module], "forward_pre_hooks")[0].values()
    tellers = module, *(hook for hook in hooks if f"{getattr(hook, 'name', '')}_" == prefix)
    told = [dim for teller in tellers if type(dim := getattr(teller, "dim", None)) is int]
    return next((dim for dim in (*told, 0, 1) if abs(dim) < weight.dim() and weight.shape[dim] == rows), None)
