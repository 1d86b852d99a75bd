"""Eight modes on a circle: which optimizers hold them all, and what becomes of the Jacobian's eigenvalues."""

import warnings
from contextlib import suppress
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tyro

import curvgan
from curvgan import studies
from curvgan.studies import Table, publish, run_jobs

SOLVE = {"rtol": 0.1, "max_iter": 3}
METHODS: dict[str, dict[str, Any]] = {
    **{
        name: {"base": "rmsprop"}
        for name in ("simultaneous", "alternating", "extragradient", "optimistic", "consensus", "sga", "lcgd", "lola")
    },
    "adam": {},
    "cgd": {"lr": 0.05, **SOLVE},
    "acgd": SOLVE,
    "follow-the-ridge": {"lr": 0.05, "damping": 1.0, **SOLVE},
}


def leading_eigenvalues(folder: str, step: int, count: int) -> list[list[float]]:
    """Return the real and imaginary parts of the Jacobian's largest eigenvalues at one step of a run."""
    run = curvgan.load_run(folder, step)
    draw_batch = run.batches()
    with run.game.linearize(*draw_batch()) as point:
        values = curvgan.analysis.eigenvalues(point.jacobian(), k=count, rtol=1e-2)
    return [[value.real, value.imag] for value in values.tolist()]


def train_and_measure(job: tuple[str, int, int]) -> dict[str, Any]:
    method, seed, steps = job
    options: dict[str, Any] = {"lr": 1e-3, "steps": steps, "snapshot_every": steps, "sample_every": steps}
    options |= METHODS[method]
    spectra = {}
    with TemporaryDirectory() as folder:
        # A run that diverges is saved at its last finite step, and is measured there.
        with suppress(curvgan.CurvganError), warnings.catch_warnings():
            # The solves are cut off on purpose, and mode collapse is what this experiment measures.
            warnings.simplefilter("ignore", curvgan.CurvganWarning)
            curvgan.train("mlp", method, data="ring", batch_size=512, seed=seed, out=folder, quiet=True, **options)
            if seed == 0:
                spectra["before"] = leading_eigenvalues(folder, 0, count=min(steps, 16))
                spectra["after"] = leading_eigenvalues(folder, steps, count=min(steps, 16))
        run = curvgan.load_run(folder)
        points = run.sample(2048)
        seconds = run.metrics[-1]["time"]
    shares = studies.shares_of_modes("ring", points)
    return {
        "method": method,
        "seed": seed,
        "modes": int((shares >= 0.02).sum()),
        "near_a_mode": float(shares.sum()),
        "steps": run.step,
        "ms_a_step": seconds / run.step * 1e3,
        "eigenvalues": spectra,
        "points": points[:600].tolist(),
    }


def main(steps: int = 2500, seeds: int = 3, quick: bool = False, workers: int = 2, out: Path = Path("out")) -> None:
    """A mode is held if 2% of the samples lie within 0.1 of it. The pictures are of the first seed."""
    jobs = list(product(METHODS, range(1 if quick else seeds), [1 if quick else steps]))
    results = run_jobs(train_and_measure, jobs, workers)
    figure, panels = studies.figure(4, len(METHODS) // 2, size=(14, 9))
    rows = []
    for method, above, below in zip(METHODS, panels[::2].flat, panels[1::2].flat, strict=True):
        own = [result for result in results if result["method"] == method]
        above.plot(*curvgan.data.mixture_modes("ring").T, "o", color="lightgray", markersize=11, zorder=0)
        above.scatter(*zip(*own[0]["points"], strict=True), s=3)
        above.set(title=method, xlim=(-1.5, 1.5), ylim=(-1.5, 1.5), xticks=[], yticks=[], aspect=1)
        studies.draw_spectra(below, {when: np.array(pairs) @ [1, 1j] for when, pairs in own[0]["eigenvalues"].items()})
        near, ms = (np.mean([result[key] for result in own]) for key in ("near_a_mode", "ms_a_step"))
        rows.append([method, " ".join(str(result["modes"]) for result in own), f"{near:.0%}", f"{ms:.1f}"])
    numbers = [{key: value for key, value in result.items() if key != "points"} for result in results]
    publish(out, "ring", figure, Table(("method", "modes held", "near a mode", "ms a step"), rows), numbers)


if __name__ == "__main__":
    tyro.cli(main)
