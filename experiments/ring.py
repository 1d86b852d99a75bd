"""Eight modes on a circle: which optimizers hold them all, and what becomes of the Jacobian's eigenvalues."""

import warnings
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

import curvgan
from curvgan import studies
from curvgan.studies import Settings, Table, Trainer, builtin_trainer, publish, run_jobs

SOLVE = {"rtol": 0.1, "max_iter": 3}
METHODS: dict[Any, dict[str, Any]] = {
    **{
        name: {"base": "rmsprop"}
        for name in ("simultaneous", "alternating", "extragradient", "optimistic", "consensus", "sga", "lcgd", "lola")
    },
    "adam": {},
    "cgd": {"lr": 0.05, **SOLVE},
    "acgd": SOLVE,
    "follow-the-ridge": {"lr": 0.05, "damping": 1.0, **SOLVE},
}


def leading_eigenvalues(trainer: Trainer, count: int) -> list[list[float]]:
    assert callable(trainer.setup.batches)
    with trainer.game.linearize(*trainer.setup.batches()) as point:
        return [[z.real, z.imag] for z in curvgan.analysis.eigenvalues(point.jacobian(), k=count, rtol=1e-2).tolist()]


def run(job: tuple[Any, int, int]) -> dict[str, Any]:
    method, seed, steps = job
    options: dict[str, Any] = {"lr": 1e-3} | METHODS[method]
    trainer = builtin_trainer(Settings(data="ring", batch_size=512, optimizer=method, seed=seed, **options))
    count = min(steps, 16) * (seed == 0)
    spectra = {"before": leading_eigenvalues(trainer, count)} if count else {}
    with suppress(curvgan.CurvganError), warnings.catch_warnings():
        warnings.simplefilter("ignore", curvgan.CurvganWarning)  # solves are cut off on purpose
        while trainer.step < steps:
            trainer.advance()
        spectra |= {"after": leading_eigenvalues(trainer, count)} if count else {}
    points = trainer.sample()
    assert points is not None
    shares = (torch.cdist(points, curvgan.data.mixture_modes("ring")) < 0.1).float().mean(0)
    held = {"modes": int((shares >= 0.02).sum()), "near_a_mode": float(shares.sum())}
    timing = {"steps": trainer.step, "ms_a_step": trainer.seconds / trainer.step * 1e3}
    return {"method": method, "seed": seed, **held, **timing, "eigenvalues": spectra, "points": points[:600].tolist()}


def main(steps: int = 2500, seeds: int = 3, quick: bool = False, workers: int = 2, out: Path = Path("out")) -> None:
    """A mode is held if 2% of the samples lie within 0.1 of it. The pictures are of the first seed."""
    results = run_jobs(run, list(product(METHODS, range(1 if quick else seeds), [1 if quick else steps])), workers)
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
