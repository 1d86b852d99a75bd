"""The four-network game, trained with SGA to turn sneakers into ankle boots and back."""

from pathlib import Path

import numpy as np
import tyro
from torch import Tensor

import curvgan
from curvgan import studies
from curvgan.studies import Table, publish

# One call of the model's sample function gives, for both domains, 8 images, their translations and the way back.
SAMPLE_COUNT = 2 * 3 * 8


def cycle_error(samples: Tensor) -> float:
    real, _, translated_back = samples.unflatten(0, (2, 3, -1)).unbind(1)
    return float((real - translated_back).abs().mean())


def main(
    data: str = "sample",
    data_b: str | None = None,
    steps: int = 400,
    device: str = "cpu",
    quick: bool = False,
    out: Path = Path("out"),
) -> None:
    """Train, and draw the losses beside each domain's images, their translations and the way back."""
    steps = 2 if quick else steps
    run = curvgan.train(
        "cyclegan",
        "sga",
        data=data,
        data_b=data_b,
        device=device,
        width=1 if quick else 8,
        batch_size=4,
        base="adam",
        align=False,
        lam=0.01,
        lr=2e-3,
        steps=steps,
        snapshot_every=steps,
        out=out / "cyclegan",
        overwrite=True,
    )
    before = curvgan.load_run(run.path, 0, device=device).sample(SAMPLE_COUNT)
    after = run.sample(SAMPLE_COUNT)
    errors = [cycle_error(before), cycle_error(after)]
    records = run.metrics
    figure, (left, right) = studies.figure(1, 2, size=(10, 3.8))
    losses = {player: [record["losses"][player] for record in records] for player in "GD"}
    for player, values in losses.items():
        left.semilogy(values, linewidth=0.8, label=player)
    left.set(xlabel="step", ylabel="loss")
    left.legend()
    right.imshow(studies.picture_of(after))
    right.set_axis_off()
    rows = [[f"loss of {p}", f"{values[0]:.2f}", f"{np.mean(values[-20:]):.2f}"] for p, values in losses.items()]
    rows += [["cycle error", *(f"{error:.2f}" for error in errors)], ["seconds", "0", f"{records[-1]['time']:.0f}"]]
    publish(
        out, "cyclegan", figure, Table(("", "start", "end"), rows), {"cycle_error": errors, "steps": records}, device
    )


if __name__ == "__main__":
    tyro.cli(main)
