"""DCGAN on real images: consensus, SGA and ACGD against Adam at equal wall time, scored by KID.

It needs the extra curvgan[experiments], and downloads facebook/dinov2-small for its features.
"""

import dataclasses
import importlib
import warnings
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torchmetrics.image.kid import KernelInceptionDistance

import curvgan
from curvgan import studies
from curvgan.studies import Settings, Table, builtin_trainer, publish, run_jobs

METHODS: dict[Any, dict[str, Any]] = {
    "adam": {},
    "consensus": {"gamma": 0.1},
    "sga": {"lam": 0.1},
    "acgd": {"rtol": 0.1, "max_iter": 5},
}
RATES = (2e-4, 1e-3, 5e-3)


class Features(nn.Module):
    """DINOv2's pooled output, or without a model the pixels themselves."""

    def __init__(self, model: str | None, side: int) -> None:
        super().__init__()
        self.side = side
        self.model = model and importlib.import_module("transformers").AutoModel.from_pretrained(model).eval()

    def forward(self, images: Tensor) -> Tensor:
        images = F.interpolate(images.expand(-1, 3, -1, -1), self.side, mode="bilinear") / 2 + 0.5
        mean, deviation = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        images = (images - mean) / deviation
        return (
            torch.cat([self.model(part).pooler_output for part in images.split(64)])
            if self.model
            else images.flatten(1)
        )


def run(job: tuple[Settings, float, int]) -> tuple[int, Tensor]:
    """Train for so many seconds. Returns the steps taken, and samples."""
    settings, seconds, count = job
    trainer = builtin_trainer(settings)
    with suppress(curvgan.CurvganError), warnings.catch_warnings():
        warnings.simplefilter("ignore", curvgan.CurvganWarning)  # solves are cut off on purpose
        while trainer.seconds < seconds:
            trainer.advance()
    assert trainer.setup.sample is not None
    with torch.no_grad():
        return trainer.step, torch.cat([trainer.setup.sample().cpu() for _ in range(count // 64)])


def real_images(settings: Settings, count: int) -> Tensor:
    batches = builtin_trainer(dataclasses.replace(settings, batch_size=count)).setup.batches
    assert callable(batches)
    return batches()[0]


def main(
    data: str = "sample", full: bool = False, quick: bool = False, workers: int = 2, out: Path = Path("out")
) -> None:
    """Train each method at each rate from three seeds.

    Args:
        data: As for curvgan train.
        full: 64x64 images, width 64, batch 128 and ten minutes a run, on a GPU.
        quick: One step of each, scored on pixels, to see that it runs.
        workers: Runs at a time on the CPU, with one thread each.
    """
    shared = Settings(data=data, width=2 if quick else 16, batch_size=32)
    seconds, count, side, seeds, rates = (1e-3, 64, 8, 1, RATES[:1]) if quick else (25.0, 256, 56, 3, RATES)
    if full:
        shared = Settings(data=data, image_size=64, width=64, batch_size=128, device="cuda")
        seconds, count, side, workers = 600.0, 2048, 224, 1
    features = Features(None if quick else "facebook/dinov2-small", side).to(shared.device)
    with warnings.catch_warnings(action="ignore"):  # that it keeps all features in memory
        kid = KernelInceptionDistance(features, subset_size=count // 2, reset_real_features=False).to(shared.device)
    kid.update(real_images(shared, count).to(shared.device), real=True)

    plans = [
        dataclasses.replace(shared, optimizer=method, lr=rate, seed=seed, **METHODS[method])
        for seed, method, rate in product(range(seeds), METHODS, rates)
    ]
    outcomes = run_jobs(run, [(plan, seconds, count) for plan in plans], workers)
    results: list[dict[str, Any]] = []
    for plan, (steps, samples) in zip(plans, outcomes, strict=True):
        kid.reset()
        kid.update(samples.to(shared.device), real=False)
        score = float(kid.compute()[0])
        results.append({"method": plan.optimizer, "lr": plan.lr, "seed": plan.seed, "steps": steps, "kid": score})

    figure, panels = studies.figure(2, len(METHODS), size=(12, 6), sharey="row")
    rows = []
    for method, above, below in zip(METHODS, *panels, strict=True):
        own = {number: result for number, result in enumerate(results) if result["method"] == method}
        scores = np.array([result["kid"] for result in own.values()]).reshape(seeds, len(rates))
        above.semilogx(rates, scores.T, ".", rates, scores.mean(0), "-", color="C0")
        above.minorticks_off()
        above.set_xticks(rates, [f"{rate:g}" for rate in rates])
        above.set(title=method, xlabel="learning rate", ylabel="KID, lower is better")
        below.imshow(studies.picture_of(outcomes[min(own, key=lambda number: own[number]["kid"])][1][:64]))
        below.set_axis_off()
        cells = [f"{column.mean():.2f} ± {column.std():.2f}" for column in scores.T]
        rows.append([method, *cells, f"{np.mean([result['steps'] for result in own.values()]):,.0f}"])
    table = Table(("KID at rate", *(f"{rate:g}" for rate in rates), "steps"), rows)
    publish(out, "dcgan_images", figure, table, results, shared.device)


if __name__ == "__main__":
    tyro.cli(main)
