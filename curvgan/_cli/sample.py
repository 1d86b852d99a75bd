"""``curvgan sample`` and ``curvgan score``."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro
from torch import Tensor

from curvgan._cli.output import write_json
from curvgan._core import plots
from curvgan._core.errors import UsageError
from curvgan._core.files import writing
from curvgan._core.text import as_csv
from curvgan._runs.results.loading import load_run
from curvgan._runs.results.run import Run
from curvgan._runs.scores.scorer import USUAL_COUNT
from curvgan._runs.settings.fields import absolute
from curvgan._runs.settings.usage import blamed_on_flags, require_writable

MAX_IN_A_GRID = 4096
_FOR_PAPERS = ".pdf", ".svg"


@dataclass(kw_only=True)
class _OnARun:
    folder: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN")]
    """A run's folder, its checkpoint.pt, or a snapshot."""
    step: int | None = None
    """A step that --snapshot-every kept. By default the last."""
    model: str | None = None
    """path/to/file.py:function, for a run whose model was given to curvgan.train as an object."""
    raw: tyro.conf.FlagCreatePairsOff[bool] = False
    """Use the raw weights, although the run has a moving average."""
    seed: int = 0
    """Seeds the noise."""
    device: str = "cpu"
    """cpu, cuda or cuda:N."""
    traceback: tyro.conf.FlagCreatePairsOff[bool] = False
    """Show a failure's whole traceback."""

    def load(self) -> Run:
        with blamed_on_flags():
            average = False if self.raw else None
            model = absolute("model", self.model)
            run = load_run(self.folder, self.step, average=average, device=self.device, model=model)
        if run.edited_files:
            print(f"warning: {', '.join(run.edited_files)} changed since this run trained.", file=sys.stderr)
        return run


@dataclass(kw_only=True)
class Sample(_OnARun):
    """Draw samples from a run: a grid, single files, or interpolations."""

    out: Path = Path("samples.png")
    """A .png, .jpg, .pdf or .svg file for one picture, or a folder for a PNG file a sample."""
    count: int | None = None
    """By default 64 images, or 2,048 points."""
    interpolate: tyro.conf.FlagCreatePairsOff[bool] = False
    """Each row of eight walks from one noise vector to another."""

    def run(self) -> int:
        as_grid = bool(self.out.suffix) and not self.out.is_dir()
        if as_grid and self.out.suffix.lower() not in (".png", ".jpg", ".jpeg", *_FOR_PAPERS):
            raise UsageError(
                f"--out {self.out} has no known image suffix. End it in .png, .jpg, .pdf or .svg, or name a folder."
            )
        run = self.load()
        with blamed_on_flags():
            is_points = run.sample(1).dim() == 2
            count = (2048 if is_points else 64) if self.count is None else self.count
            if as_grid and not is_points and count > MAX_IN_A_GRID:
                raise UsageError(
                    f"A grid holds at most {MAX_IN_A_GRID:,} images. Lower --count, or name a folder as --out."
                )
            if is_points and not as_grid:
                raise UsageError("This run's samples are points, which make one picture. End --out in .png.")
            samples = run.interpolate(-(-count // 8), self.seed) if self.interpolate else run.sample(count, self.seed)
        if as_grid:
            require_writable("--out", self.out)
            with writing(self.out):
                if self.out.suffix.lower() in _FOR_PAPERS:
                    plots.figure_of(samples).savefig(self.out)
                else:
                    plots.picture_of(samples).convert("RGB").save(self.out)
        else:
            self._write_singly(samples[:count])
        print(f"Saved {len(samples) if as_grid else count:,} samples of step {run.step} in {self.out}")
        return 0

    def _write_singly(self, samples: Tensor) -> None:
        paths = [self.out / f"seed{self.seed}_{number:05d}.png" for number in range(len(samples))]
        if taken := next(filter(Path.exists, paths), None):
            raise UsageError(f"{taken} exists already. Choose another --out or --seed.")
        require_writable("--out", paths[0])
        for path, tile in zip(paths, plots.tiles_of(samples), strict=True):
            with writing(path):
                tile.save(path)


@dataclass(kw_only=True)
class Score(_OnARun):
    """Compare a run's samples with its data: the Fréchet distance, KID, precision and recall.

    A model with a score of its own gives that, and the others only with --features."""

    features: str | None = None
    """random (the default: fixed random convolutions), pixels, inception for FID, a Hugging Face model such as
    facebook/dinov2-small, a TorchScript file, or path/to/file.py:function."""
    count: int = USUAL_COUNT
    """Samples to draw. Papers use 50000."""
    real_count: int | None = None
    """The most real samples to use. By default as many."""
    json: Path | None = None
    """Also write the results to this file."""
    csv: Path | None = None
    """Also write the table to this file."""

    def run(self) -> int:
        require_writable("--json", self.json)
        require_writable("--csv", self.csv)
        run = self.load()
        result: dict[str, object] = {}
        with blamed_on_flags():
            if (own := run.own_score()) is not None:
                print(f"{self.folder} at step {run.step} has the score {own:.4g}.")
                result["score"] = own
            if own is None or (self.features and run.has_samples):
                scores = run.score(self.features or "random", self.count, real_count=self.real_count, seed=self.seed)
                print(f"{self.folder} at step {run.step}: {scores.text(width=None)}")
                result |= scores.to_dict()
        record = {"run": str(self.folder), "step": run.step, "seed": self.seed, **result}
        write_json(self.json, {"format_version": 1, **record})
        as_csv([record], self.csv)
        return 0
