"""Two published findings: opponent shaping makes prisoners cooperate, and Newton's method ignores conditioning."""

from pathlib import Path

import tyro

from curvgan import studies

GAMES = {
    "ipd": [
        "--methods",
        "simultaneous",
        "lola",
        "sos",
        "--steps",
        100,
        "--seeds",
        20,
        "--evaluations",
        20,
        "--threshold",
        0.25,
    ],
    "gaussian": [
        *("--methods", "simultaneous --lr 0.5", "extragradient --lr 1", "follow-the-ridge", "gdn", "complete-newton"),
        *("--steps", 12, "--evaluations", 12),
    ],
}


def main(quick: bool = False, workers: int = 2, out: Path = Path("out")) -> None:
    """Each game gets a folder with a table and curves."""
    for game, words in GAMES.items():
        brief = ["--steps", 2, "--seeds", 1] * quick
        studies.compare("--model", game, *words, *brief, "--jobs", workers, "--out", out / game)


if __name__ == "__main__":
    tyro.cli(main)
