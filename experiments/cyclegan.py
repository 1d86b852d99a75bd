"""The four-network game, trained with SGA to turn sneakers into ankle boots and back."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import tyro
from rich.progress import track

from curvgan import studies
from curvgan.studies import Settings, Table, builtin_trainer, publish


def main(
    data: str = "sample",
    data_b: str | None = None,
    steps: int = 400,
    device: str = "cpu",
    quick: bool = False,
    out: Path = Path("out"),
) -> None:
    """Train, and draw the losses beside each domain's images, their translations and the way back."""
    task = Settings(model="cyclegan", data=data, data_b=data_b, device=device, width=1 if quick else 8, batch_size=4)
    trainer = builtin_trainer(replace(task, optimizer="sga", base="adam", align=False, lam=0.01, lr=2e-3))

    def cycle_error() -> float:
        samples = trainer.sample()
        assert samples is not None
        real, _, back = samples.unflatten(0, (2, 3, -1)).unbind(1)
        return float((real - back).abs().mean())

    errors = [cycle_error()]
    records = [trainer.advance() for _ in track(range(2 if quick else steps), "training")]
    errors.append(cycle_error())
    figure, (left, right) = studies.figure(1, 2, size=(10, 3.8))
    losses = {player: [record["losses"][player] for record in records] for player in "GD"}
    for player, values in losses.items():
        left.semilogy(values, linewidth=0.8, label=player)
    left.set(xlabel="step", ylabel="loss")
    left.legend()
    right.imshow(studies.picture_of(trainer.sample()))
    right.set_axis_off()
    rows = [[f"loss of {p}", f"{values[0]:.2f}", f"{np.mean(values[-20:]):.2f}"] for p, values in losses.items()]
    rows += [["cycle error", *(f"{error:.2f}" for error in errors)], ["seconds", "0", f"{trainer.seconds:.0f}"]]
    publish(
        out, "cyclegan", figure, Table(("", "start", "end"), rows), {"cycle_error": errors, "steps": records}, device
    )


if __name__ == "__main__":
    tyro.cli(main)
