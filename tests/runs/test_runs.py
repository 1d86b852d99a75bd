"""A run folder as a researcher uses it, and the slips that must cost nothing."""

import errno
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from curvgan._runs.recipes import defaults

pytest.importorskip("tyro")
from PIL import Image

import curvgan
from curvgan._cli.main import main
from curvgan._core import plots
from curvgan._runs.loop.in_memory import builtin_trainer
from curvgan._runs.recipes import builtin
from tests.helpers import oracles
from tests.helpers.runs import RING
from tests.helpers.runs import TINY
from tests.helpers.runs import assert_same_run
from tests.helpers.runs import metrics
from tests.helpers.runs import train
from tests.helpers.runs import checkpoint, config, contents

OWN = """
from pathlib import Path
import torch, curvgan

SHIFT = torch.randn(2)

def build(data: Path = None, width: int = 3, depth: int = 1, gamma=0.5, fails: bool = False):
    G, D = torch.nn.Linear(width, 2), torch.nn.Sequential(*[torch.nn.Linear(2, 2) for _ in range(depth)])
    points = torch.randn(8, 2) if data is None else torch.load(data)

    def loss(x):
        value = gamma * (D(G(torch.randn(len(x), width))) * D(x + SHIFT)).sin().mean() * (1 // (not fails))
        return value, {"$a_^$": {"mean": x.mean(), "count": len(x)}, "nan": float("nan"), "images": x}

    game = curvgan.Game({"G": G, "D": D}, loss, maximize="G")
    return curvgan.Setup(game, lambda: points, lambda: G(torch.randn(16, width)))
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(OWN)
    Path("photos").mkdir()
    for number, image in enumerate(curvgan.data.fashion_mnist(14, size=16)[0]):
        plots.tiles_of(image[None])[0].save(f"photos/{number}.png")








def test_a_run_opens_at_any_kept_step_without_its_data(undrawn):
    flags = *TINY, "--data", "photos", "--ema", "0.5"
    train("short", 2, *flags), train("run", 5, *flags, "--snapshot-every", "2")
    shutil.rmtree("photos")
    state = torch.get_rng_state()
    run = curvgan.load_run("run", 2)
    assert (run.step, run.steps, curvgan.load_run("run").step, run.settings.width) == (2, [0, 2, 4, 5], 5, 2)
    torch.testing.assert_close(run.modules["G"].state_dict(), checkpoint("short")["players"]["G"], rtol=0, atol=0)
    samples, raw = run.sample(70, seed=1), curvgan.load_run("run", 2, average=False)
    assert samples.shape == (70, 1, 16, 16)
    assert torch.equal(samples[:3], curvgan.load_run("run/snapshots/step_0000002.pt", average=True).sample(3, seed=1))
    assert not any(torch.equal(samples, other) for other in (run.sample(70, seed=2), raw.sample(70, seed=1)))
    assert oracles.same(oracles.snapshot(run.modules["G"]), oracles.snapshot(raw.modules["G"]))
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(curvgan.CurvganError, match="kept the steps 0, 2, 4, 5, and not 3"):
        curvgan.load_run("run", 3)


def test_the_average_is_warmed_up_and_loads_into_the_generator(undrawn):
    train("run", 4, *TINY, "--ema", "0.999", "--snapshot-every", "1")
    expected = curvgan.load_run("run", 0).modules["G"].state_dict()
    for step in range(1, 5):
        now, weight = curvgan.load_run("run", step).modules["G"].state_dict(), 10 / (9 + step)
        expected = {k: v.lerp(now[k], weight) if v.is_floating_point() else now[k] for k, v in expected.items()}
    G, _ = curvgan.models.dcgan(size=16, channels=1, width=2)
    G.load_state_dict(checkpoint("run")["averaged_players"]["G"])
    torch.testing.assert_close(G.state_dict(), expected)


def test_samples_come_as_a_grid_as_files_and_as_walks(undrawn):
    train("run", 1, *TINY)
    assert main(["sample", "run", "--out", "grid.png", "--count", "16"]) == 0
    assert main(["sample", "run", "--out", "files", "--count", "3", "--seed", "4"]) == 0
    assert main(["sample", "run", "--out", "files", "--count", "3", "--seed", "4"]) == 2
    assert np.asarray(Image.open("grid.png")).shape == (4 * (2 * 17 + 1), 4 * (8 * 17 + 1), 3)
    expected = (curvgan.load_run("run").sample(3, 4)[2, 0] + 1) * 127.5
    np.testing.assert_allclose(np.asarray(Image.open("files/seed4_00002.png")), expected, atol=0.51)

    train("linear", 1, "--model", "own.py:build")
    run = curvgan.load_run("linear")
    walk, ends = (points - run.modules["G"].bias for points in (run.interpolate(1, frames=3), run.sample(3)))
    torch.testing.assert_close(walk, torch.stack([ends[0], (ends[0] + ends[2]) / 2**0.5, ends[2]]))


@pytest.mark.parametrize("channels", [2, 4])
def test_a_run_on_other_channels_than_colours_trains_draws_and_scores(channels):
    np.save("bands.npy", np.random.default_rng(0).random((14, channels, 16, 16)))
    assert train("run", 1, *TINY, "--data", "bands.npy") == train("run", 2, "--resume") == 0
    assert main(["score", "run", "--count", "14"]) == main(["sample", "run", "--out", "files", "--count", "1"]) == 0
    expected = torch.cat(list(curvgan.load_run("run").sample(1)[0]), 1)
    np.testing.assert_allclose(np.asarray(Image.open("files/seed0_00000.png")), (expected + 1) * 127.5, atol=0.51)
    real, other = curvgan.data.fashion_mnist(200 * channels, size=16)[0].view(2, 100, channels, 16, 16)
    blank_last = other.index_fill(1, torch.tensor(channels - 1), -1)
    assert abs(curvgan.score(other, real).kid) < 0.1 * curvgan.score(blank_last, real).kid


def test_a_score_counts_each_real_image_once(undrawn):
    train("run", 1, *TINY, "--data", "photos")
    assert main(["score", "run", "--count", "40", "--json", "s.json"]) == 0
    report = json.loads(Path("s.json").read_text())
    assert (report["real_count"], report["fake_count"], report["recall"]) == (14, 40, 0)


def test_a_fork_starts_from_a_run_with_new_settings(undrawn):
    train("run", 2, *TINY, "--data", "photos")
    assert train("fork", 1, "--init-from", "run", "--optimizer", "simultaneous", "--snapshot-every", "1") == 0
    torch.testing.assert_close(torch.load("fork/snapshots/step_0000000.pt")["players"], checkpoint("run")["players"])
    assert [config("fork")[key] for key in ("width", "base", "data")] == [2, "rmsprop", str(Path("photos").resolve())]
    assert train("fork", 2, "--resume") == 0
    assert train("wider", 1, "--init-from", "run", "--width", "3") == 2


@pytest.mark.parametrize(
    "pack",
    [
        lambda G, D: G.state_dict(),
        lambda G, D: torch.nn.DataParallel(G).state_dict(),
        lambda G, D: {"G": G.state_dict(), "D": D.state_dict()},
        lambda G, D: {"epoch": 3, "generator": G.state_dict(), "optimizer": {"state": {}}},
        lambda G, D: {"state_dict": torch.nn.ModuleDict({"G": G, "D": D}).state_dict()},
    ],
)
def test_a_fork_starts_from_a_plain_state_dict(pack, undrawn):
    G, D = curvgan.models.mlp(width=4)
    torch.save(pack(G, D), "weights.pt")
    assert train("run", 1, *RING, "--init-from", "weights.pt", "--snapshot-every", "1") == 0
    torch.testing.assert_close(curvgan.load_run("run", 0).modules["G"].state_dict(), G.state_dict())
    assert train("other", 1, "--data", "ring", "--init-from", "weights.pt") == 2


def test_the_spectrum_over_a_run_is_that_of_each_snapshot(undrawn):
    train("run", 2, *RING, "--width", "2", "--lr", "0.1", "--snapshot-every", "2")
    assert main(["spectrum", "--checkpoint", "run", "--history", "--json", "all.json"]) == 0
    report = json.loads(Path("all.json").read_text())
    assert (report["batch_size"], [record["step"] for record in report["history"]]) == (8, [0, 2])
    for record in report["history"]:
        run = curvgan.load_run("run", record["step"])
        values = torch.linalg.eigvals(oracles.dense_jacobian(run.game, *run.batches()()))
        assert record["leftmost"][0] == pytest.approx(values.real.min().item(), abs=1e-4)
        assert record["fastest_rotation"][1] == pytest.approx(values.imag.max().item(), abs=1e-4)


def test_the_record_holds_what_was_used_and_outlives_a_change_of_defaults(monkeypatch, undrawn):
    flags = "--batch-size", "2", "--image-size", "16", "--optimizer", "consensus"
    monkeypatch.setitem(defaults.ON_IMAGES, "consensus", {"width": 2})
    train("whole", 2, *flags), train("run", 1, *flags)
    used = {"model": "dcgan-lean", "channels": 1, "width": 2, "loss": "non-saturating", "base": "rmsprop", "gamma": 10}
    assert {key: config("run")[key] for key in (*used, "backend", "lr_d")} == used | {"backend": "fast", "lr_d": 2e-4}
    monkeypatch.setitem(defaults.ON_IMAGES, "consensus", {"width": 3, "lr": 0.1})
    monkeypatch.setitem(curvgan.optim.Consensus.__init__.__kwdefaults__, "gamma", 1.0)
    assert train("run", 2, "--resume") == 0
    assert_same_run("run", "whole")


def test_a_models_own_options_and_aux_are_recorded():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    torch.save(torch.ones(5, 2), "points.pt")
    flags = "--model", "own.py:build", "--data", "points.pt", "--depth", "2", "--gamma", "3", "--tensorboard"
    assert train("whole", 3, *flags) == train("run", 2, *flags) == train("run", 3, "--resume") == 0
    assert_same_run("run", "whole")
    assert (config("run")["width"], config("run")["model_options"]) == (3, {"depth": 2, "gamma": 3, "fails": False})
    assert len(curvgan.load_run("run").modules["D"]) == 2
    assert metrics("run")[0]["aux"] == {"$a_^$/mean": 1, "$a_^$/count": 5, "nan": None}
    assert [e.value for e in events.EventAccumulator("whole/tensorboard").Reload().Scalars("aux/$a_^$/count")] == [
        5
    ] * 3
    assert len(plots.loss_curves(metrics("run")).axes) == 2 + 3
    assert train("run", 4, "--resume", "--depth", "3") == 2
    assert main(["check", "--model", "own.py:build", "--data", "points.pt", "--depth", "2"]) == 0
    with pytest.raises(SystemExit, match="2"):
        train("other", 1, "--model", "own.py:build", "--dpeth", "2")


@pytest.mark.parametrize(
    "name", ["config.json", "checkpoint.pt", "metrics.jsonl", "samples/step_0000001.png", "data.png"]
)
def test_overwrite_deletes_nothing_that_curvgan_did_not_write(name, capsys):
    Path("theirs/samples").mkdir(parents=True)
    torch.save({"G": 1}, f"theirs/{name}") if name.endswith(".pt") else Path("theirs", name).write_text('{"lr": 1}')
    before = contents("theirs")
    assert train("theirs", 1, *RING, "--overwrite") == 2
    assert f"{Path(name).name} was not written by curvgan" in capsys.readouterr().err
    assert contents("theirs") == before


def full_disk(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_an_old_run_goes_only_once_the_new_one_has_started(monkeypatch, capsys):
    train("run", 2, *RING, "--snapshot-every", "1")
    Path("run/samples/step_best.png").write_text("mine")
    before = contents("run")
    assert train("run", 2, "--model", "own.py:build", "--fails", "--overwrite") == 1
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", full_disk)
        assert train("run", 2, *RING, "--overwrite") == 1
    assert "checkpoint.pt: No space left" in capsys.readouterr().err
    assert contents("run") == before
    flags = *RING, "--seed", "1", "--snapshot-every", "3"
    assert train("run", 3, *flags, "--overwrite") == train("fresh", 3, *flags) == 0
    assert_same_run("run", "fresh")
    torch.testing.assert_close(*(torch.load(f"{run}/snapshots/step_0000000.pt")["players"] for run in ("run", "fresh")))
    assert (curvgan.load_run("run").steps, Path("run/samples/step_best.png").exists()) == ([0, 3], True)


@pytest.mark.parametrize("had_a_run", [True, False])
def test_one_whole_run_is_there_at_every_instant_of_a_swap(had_a_run, monkeypatch, undrawn):
    """A copy of the folder from before each change to it is what a kill would leave."""
    old, new = ((*RING, "--seed", seed, "--snapshot-every", "1") for seed in "01")
    train("old", 3, *old), train("new", 3, *new)
    Path("run").mkdir()
    Path("run/notes.txt").write_text("mine")
    if had_a_run:
        train("run", 2, *old)
    instants = []

    def noting(change):
        def noted(*args, **kwargs):
            if not instants or contents_of(instants[-1]) != contents_of("run"):
                instants.append(shutil.copytree("run", f"killed{len(instants)}"))
            return change(*args, **kwargs)

        return noted

    def contents_of(folder):
        return {path.relative_to(folder): content for path, content in contents(folder).items()}

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, noting(getattr(os, name)))
        assert train("run", 1, *new, "--overwrite") == 0
    seeds = []
    for killed in instants:
        if not had_a_run and not seeds and not Path(killed, "new-run.curvgan").exists():
            continue
        run = curvgan.load_run(killed)
        seeds.append(run.settings.seed)
        assert run.steps == [[0, 1, 2], [0, 1]][seeds[-1]]
        assert not had_a_run or all(Path(killed, name).exists() for name in ("config.json", "checkpoint.pt"))
        assert train(killed, 3, "--resume") == 0
        assert_same_run(killed, ["old", "new"][seeds[-1]])
        assert contents_of(killed).keys() - contents_of("new").keys() == {Path("notes.txt")}
    assert (seeds, set(seeds)) == (sorted(seeds), {1, 1 - had_a_run})
    assert had_a_run or train(instants[1], 1, *new) == 0


def zeroed(path):
    with zipfile.ZipFile(path) as archive:
        tensor = archive.read(max((i for i in archive.infolist() if "/data/" in i.filename), key=lambda i: i.file_size))
    path.write_bytes(path.read_bytes().replace(tensor, bytes(8) + tensor[8:]))


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda: Path("run/checkpoint.pt").unlink(), "has no checkpoint.pt"),
        (lambda: zeroed(Path("run/checkpoint.pt")), "checksum"),
        (lambda: (Path("run/checkpoint.pt").unlink(), Path("run/checkpoint.pt").mkdir()), "Cannot read"),
        (lambda: Image.new("L", (16, 16)).save("photos/3.png"), "not what this run trained on"),
        (lambda: Path("photos/3.png").unlink(), "not what this run trained on"),
        (lambda: config("run", steps="many"), "steps = 'many'"),
        (lambda: config("run", lr=0.5), "The run has --lr"),
    ],
)
def test_a_resume_that_would_differ_is_refused_and_changes_nothing(slip, message, capsys, undrawn):
    train("run", 2, *TINY, "--data", "photos")
    slip()
    before = contents("run")
    assert main(["train", "--out", "run", "--resume"]) != 0
    assert message in capsys.readouterr().err
    assert contents("run") == before
    assert "trained on" not in message or train("run", 3, "--resume", "--new-data") == 0


@pytest.mark.parametrize("path", ["moved/", "./moved", "link", "../moved"])
def test_the_documented_edit_works(path, undrawn):
    train("whole", 3, *TINY, "--data", "photos"), train("run", 2, *TINY, "--data", "photos")
    os.rename("photos", "moved"), os.symlink("moved", "link")
    config("run", data=path, steps="3", tensorboard="false")
    assert main(["profile", "--checkpoint", "run", "--backend", "fast", "--repeats", "1"]) == 0
    assert main(["train", "--out", "run", "--resume"]) == 0
    assert_same_run("run", "whole")
    assert not Path("run/tensorboard").exists()


def test_a_run_inside_its_data_never_trains_on_its_samples(capsys):
    assert train("photos/run", 1, *TINY, "--data", "photos") == train("photos/run", 2, "--resume") == 0
    assert capsys.readouterr().out.count("Read 14 images from") == 2
    tile = np.asarray(Image.open("photos/run/data.png").convert("L"))[4:68:4, 4:68:4]
    np.testing.assert_array_equal(tile, np.asarray(Image.open("photos/0.png")))
    assert train("photos", 1, *TINY, "--data", "photos") == 2


def test_a_redraw_costs_the_same_however_long_the_run(monkeypatch):
    sizes, curves = [], plots.loss_curves
    monkeypatch.setattr(plots, "MOST_PLOTTED", 5)
    monkeypatch.setattr(plots, "loss_curves", lambda records: sizes.append([r["step"] for r in records]) or curves([]))
    train("run", 40, *RING, "--sample-every", "20")
    assert sizes == [[9, 18], [9, 18, 27, 36]]


def test_large_images_are_resized_a_batch_at_a_time():
    settings = builtin.Settings(model="cyclegan", image_size=512, width=1, batch_size=1)
    peak = curvgan.measure.peak_bytes(lambda: builtin_trainer(settings).setup.batches(), torch.device("cpu"))
    assert peak < 50e6


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("train --batch-size 100000000", "--batch-size"),
        ("train --batch-size 60000 --image-size 128", "--batch-size"),
        ("train --width 100000", "--width"),
        ("train --width 4000 --batch-size 1", "--width"),
        ("train --model cyclegan --image-size 40000", "--image-size"),
        ("hvp --model mlp --batch-size 100000000", "--batch-size"),
        ("spectrum --k 1000000", "--k"),
    ],
)
def test_an_absurd_size_is_refused_by_name(command, name, capsys):
    assert main(command.split()) == 2
    message = capsys.readouterr().err
    assert name in message
    assert "the limit is" in message
