"""Trains small runs, and reads their folders."""

import json
from pathlib import Path

import torch

from curvgan._cli.main import main

TINY = ["--width", "2", "--image-size", "16", "--batch-size", "4"]


RING = ["--data", "ring", "--width", "4", "--batch-size", "8"]


def train(out, steps, *flags):
    return main(["train", "--out", out, "--steps", str(steps), *flags])


def metrics(out):
    return [json.loads(line) | {"time": 0} for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def assert_same_run(first, second):
    a, b = (torch.load(Path(out, "checkpoint.pt"), weights_only=True) for out in (first, second))
    parts = [[run["step"], run["players"], run["average"], run["optimizer"]["state"]] for run in (a, b)]
    torch.testing.assert_close(*parts, rtol=0, atol=0)
    assert metrics(first) == metrics(second)


MODEL = """
import random, numpy as np, torch, curvgan
from functools import partial
from itertools import cycle
from torch.utils.data import DataLoader, RandomSampler

DATA = torch.randn(18, 2)

class Noisy(torch.utils.data.Dataset):
    __len__ = lambda self: len(DATA)
    __getitem__ = lambda self, index: DATA[index] + torch.randn(2)

def seeded():
    return torch.Generator().manual_seed(5)

def build():
    G, D = curvgan.models.mlp(width=4)
    loss = lambda x: curvgan.losses.non_saturating(D(x), D(G(torch.randn(len(x), 16))))
    return curvgan.Setup(curvgan.Game(dict(G=G, D=D), loss), {batches})
"""


def checkpoint(run):
    return torch.load(Path(run, "checkpoint.pt"), weights_only=True)


def config(run, **changes):
    path = Path(run, "config.json")
    values = json.loads(path.read_text()) | changes
    if changes:
        path.write_text(json.dumps(values, indent=1), encoding="utf-8-sig", newline="\r\n")
    return values


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}
