"""Tells whether a backend is right on an awkward game, or refuses it."""

from functools import cache

import pytest
import torch

import curvgan
from tests.helpers import awkward, oracles

BACKENDS = (*oracles.EXACT, "finite-difference")


DIRECTIONS = ("G", "D"), ("D", "G")


@cache
def probe(name, row, column, device):
    size = sum(p.numel() for p in awkward.build(name, device=device).parameters(column))
    vector = (torch.randn(size, dtype=torch.float64) / size**0.5).to(device)
    return vector, awkward.reference(name, row, column, vector, device)


def assert_right_or_refused(name, backend, device="cpu"):
    if backend in awkward.CASES[name].refused_by:
        with pytest.raises(curvgan.CurvganError, match=r"backend=|use_reentrant=False"):  # noqa: PT012
            point = awkward.build(name, backend, device=device).linearize()
            point.block("G", "D") @ point.grad("D")
        return
    probes = [probe(name, *direction, device) for direction in DIRECTIONS]
    with awkward.build(name, backend, device=device).linearize() as point:
        for direction, (vector, expected) in zip(DIRECTIONS, probes, strict=True):
            assert oracles.error(point.block(*direction) @ vector, expected) < 1e-6
