"""Every method on real images at equal wall time: at its defaults, compiled beside tuned Adam, and over many rates."""

from pathlib import Path
from typing import Any, Literal

import tyro

import curvgan

RIVALS = "adam", "acgd", "consensus", "sga"
EVERY = "adam", "rmsprop", "sgd", *(name for name in curvgan.optim.METHODS if name != "alternating")
TUNED_ADAMS = (
    {"optimizer": "adam", "lr": 0.0004},
    {"optimizer": "adam", "lr": 0.0015},
    {"optimizer": "adam", "lr": 0.0015, "r1": 1.0},
)
IN_TURNS = (
    {"optimizer": "sga", "in_turns": True},
    {"optimizer": "unrolled", "in_turns": True, "lr": 0.0007, "inner_lr": 0.0001},
    {"optimizer": "unrolled", "in_turns": True, "lr": 0.0015, "inner_lr": 0.01, "r1": 1.0},
)
RATES = 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1
UNSEEN_SEEDS = 101, 102, 103, 104, 105  # The methods' defaults were tuned on seed 0.
ONE_COMPILED_RUN = {"compile": True, "seeds": 1, "evaluations": 1}

# The keywords of curvgan.compare for each study.
STUDIES: dict[str, dict[str, Any]] = {
    "defaults": {"methods": [*EVERY, {"optimizer": "adam", "lr": 0.003}], "seconds": 30, "evaluations": 2},
    "gallery": {"methods": EVERY, "steps": 1000, **ONE_COMPILED_RUN},
    "compiled": {"methods": [*TUNED_ADAMS, *RIVALS, *IN_TURNS], "compile": True, "seconds": 45, "seeds": UNSEEN_SEEDS},
    "rates": {"methods": RIVALS, "rates": RATES, "steps": 300, "threshold": 1, **ONE_COMPILED_RUN},
    "quick": {"methods": RIVALS[:2], "steps": 1, "seeds": 1, "count": 12, "width": 2},
}


def main(
    study: Literal["defaults", "gallery", "compiled", "rates"] = "defaults",
    data: str = "sample",
    quick: bool = False,
    workers: int = 2,
    out: Path = Path("out"),
) -> None:
    """Run one study, or continue it if it was stopped. ``data`` is as for curvgan train."""
    options = STUDIES["quick" if quick else study]
    comparison = curvgan.compare(**options, data=data, jobs=workers, out=out / "images" / study)
    comparison.save_figures(comparison.path, "png")
    print(comparison)


if __name__ == "__main__":
    tyro.cli(main)
