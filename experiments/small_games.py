"""Two published findings: opponent shaping makes prisoners cooperate, and Newton's method ignores conditioning."""

from pathlib import Path
from typing import Any

import tyro

import curvgan

# The keywords of curvgan.compare for each game.
GAMES: dict[str, dict[str, Any]] = {
    "ipd": {
        "methods": ["simultaneous", "lola", "sos"],
        "steps": 100,
        "seeds": 20,
        "evaluations": 20,
        "threshold": 0.25,
    },
    "gaussian": {
        "methods": [
            {"optimizer": "simultaneous", "lr": 0.5},
            {"optimizer": "extragradient", "lr": 1.0},
            "follow-the-ridge",
            "gdn",
            "complete-newton",
        ],
        "steps": 12,
        "evaluations": 12,
    },
}


def main(quick: bool = False, workers: int = 2, out: Path = Path("out")) -> None:
    """Compare the methods on each game, which gets a folder with a table and curves."""
    shortened: dict[str, Any] = {"steps": 2, "seeds": 1} if quick else {}
    for game, options in GAMES.items():
        print(curvgan.compare(game, **options | shortened, jobs=workers, out=out / game))


if __name__ == "__main__":
    tyro.cli(main)
