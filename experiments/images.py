"""Every method on real images at equal wall time: at its defaults, compiled beside tuned Adam, and over many rates."""

from pathlib import Path
from typing import Literal

import tyro

import curvgan
from curvgan import studies

RIVALS = "adam", "acgd", "consensus", "sga"
EVERY = "adam", "rmsprop", "sgd", *(name for name in curvgan.optim.METHODS if name != "alternating")
TUNED = "adam --lr 0.0004", "adam --lr 0.0015", "adam --lr 0.0015 --r1 1"
RATES = 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1
UNSEEN_SEEDS = 101, 102, 103, 104, 105  # the recipes were tuned on seed 0
ONCE = "--compile", "--seeds", 1, "--evaluations", 1
STUDIES = {
    "defaults": ["--methods", *EVERY, "adam --lr 0.003", "--seconds", 30, "--evaluations", 2],
    "gallery": ["--methods", *EVERY, "--steps", 1000, *ONCE],
    "compiled": ["--methods", *TUNED, *RIVALS, "--compile", "--seconds", 45, "--seeds", *UNSEEN_SEEDS],
    "rates": ["--methods", *RIVALS, "--rates", *RATES, "--steps", 300, "--threshold", 1, *ONCE],
}


def main(
    study: Literal["defaults", "gallery", "compiled", "rates"] = "defaults",
    data: str = "sample",
    quick: bool = False,
    workers: int = 2,
    out: Path = Path("out"),
) -> None:
    """``data`` is as for curvgan train. A study that was stopped goes on."""
    words = (
        ["--methods", *RIVALS[:2], "--steps", 1, "--seeds", 1, "--count", 12, "--width", 2] if quick else STUDIES[study]
    )
    studies.compare(*words, "--data", data, "--jobs", workers, "--out", out / "images" / study)


if __name__ == "__main__":
    tyro.cli(main)
