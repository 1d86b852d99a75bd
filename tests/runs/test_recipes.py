"""The built-in models and losses of ``curvgan train``, its defaults, and its warnings."""

import copy
import gzip
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytest.importorskip("tyro")
from PIL import Image

import curvgan
from curvgan._cli.main import main
from curvgan._runs.loop.in_memory import builtin_trainer
from curvgan._runs.recipes import defaults
from curvgan._runs.recipes.optimizers import NAMES
from curvgan._runs.settings.fields import Settings
from curvgan.data._sources import open_images
from tests.helpers import oracles

TINY = ["--width", "2", "--image-size", "16", "--batch-size", "4"]
SMALL = {"width": 2, "image_size": 16, "batch_size": 4, "dtype": "float64"}
AILING = """
import torch, curvgan

def build(spread: float = 1.0, loss_of_d: float = 1.0, modes: int = 64):
    G, D = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    loss = lambda real: {"G": 0 * G.bias.sum(), "D": 0 * D.bias.sum() + loss_of_d}
    sample = lambda: spread * (torch.rand(modes, 1, 4, 4) * 2 - 1).repeat(64 // modes, 1, 1, 1)
    return curvgan.Setup(curvgan.Game({"G": G, "D": D}, loss), lambda: torch.rand(16, 1, 4, 4) * 2 - 1, sample)
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("curvgan._runs.loop.training._Writer.draw", lambda _: None)


def trained(*flags, out="run"):
    assert main(["train", "--out", out, "--steps", "1", *flags]) == 0
    return json.loads(Path(out, "config.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_each_recipe_is_used_and_stored(name):
    config = trained(*TINY, "--optimizer", name)
    used, recipe = config | (config["options"] or {}), json.loads(json.dumps(defaults.ON_IMAGES[name]))
    assert {key: used[key] for key in recipe} == recipe | dict.fromkeys(recipe.keys() & {"steps"}, 1)
    assert (used["model"], used["lr_d"]) == ("dcgan-lean", recipe["lr"])


def test_flags_beat_a_recipe_and_a_stored_run_ignores_it(monkeypatch):
    config = trained(*TINY, "--optimizer", "optimistic", "--base", "sgd", "--lr", "0.5", "--ema", "None")
    assert [config[key] for key in ("base", "betas", "lr_g", "ema")] == ["sgd", None, 0.5, None]
    monkeypatch.setitem(defaults.ON_IMAGES, "optimistic", {"lr": 9.0, "loss": "hinge"})
    assert trained("--resume", "--steps", "2") == config | {"steps": 2}
    assert trained(*TINY[2:], "--width", "32", out="wide")["lr"] == defaults.ON_IMAGES["adam"]["lr"] / 2


@pytest.mark.parametrize("model", ["dcgan-lean", "resnet", "r3gan"])
@pytest.mark.parametrize("flags", [[], ["--labels", "--optimizer", "consensus", "--r2", "1"]])
def test_each_model_trains_opens_and_passes_the_check(model, flags):
    trained(*TINY, "--model", model, *flags, "--steps", "2")
    run = curvgan.load_run("run")
    assert run.sample(3).shape == (3, 1, 16, 16)
    assert not flags or curvgan.check(run.game, *run.batches()()).ok


def slope_penalty(D, x, *labels):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(D(x, *labels).sum(), x, create_graph=True)[0].square().sum() / len(x) / 2


@pytest.mark.parametrize("compiled", [False, True])
def test_lazy_relativistic_training_is_the_hand_written_loop(compiled, monkeypatch):
    monkeypatch.setattr(
        curvgan.optim.Alternating,
        "compile",
        lambda self: curvgan.optim.DirectionOptimizer.compile(self, generate=False),
    )
    flags = {"loss": "relativistic", "r1": 0.3, "r2": 0.7, "penalty_every": 2, "labels": True, "compile": compiled}
    trainer = builtin_trainer(Settings(model="dcgan-lean", lr=0.01, **SMALL, **flags))
    G, D = (copy.deepcopy(trainer.game.members[name]) for name in "GD")
    for_g = torch.optim.Adam(G.parameters(), 0.01, (0.5, 0.999))
    for_d = torch.optim.Adam(D.parameters(), 0.01 * 2 / 3, (0.5 ** (2 / 3), 0.999 ** (2 / 3)))
    for step in range(4):
        trainer.advance()
        real, z, y = trainer.stream.last
        fake = G(z, y).detach()
        penalty = 0 if step % 2 else 2 * (0.3 * slope_penalty(D, real, y) + 0.7 * slope_penalty(D, fake, y))
        for_d.zero_grad(), (F.softplus(D(fake, y) - D(real, y)).mean() + penalty).backward(), for_d.step()
        for_g.zero_grad(), F.softplus(D(real, y) - D(G(z, y), y)).mean().backward(), for_g.step()
    torch.testing.assert_close(trainer.game.parameters(), [*G.parameters(), *D.parameters()], rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("build", [curvgan.models.resnet, curvgan.models.r3gan])
def test_todays_discriminators_go_through_compile(build):
    D, x, y = build(size=16, width=2, classes=3)[1].double(), torch.randn(2, 3, 16, 16).double(), torch.tensor([2, 0])
    plain, loss = copy.deepcopy(D), curvgan.compile(partial(curvgan.losses.r1_penalty, D), generate=False)
    for _ in range(2):
        expected = oracles.grad(slope_penalty(plain, x, y), list(plain.parameters()))
        assert oracles.error(oracles.grad(loss(x, y), list(D.parameters())), expected) < 1e-11


def test_labels_are_read_from_every_kind_of_data():
    classes = np.array([7, 3, 7, 5], np.uint8)
    pixels = np.ones((4, 32, 32), np.uint8) * 30 * classes[:, None, None]
    for number, (image, label) in enumerate(zip(pixels, classes, strict=True)):
        (folder := Path("tree", f"class {label}", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    np.savez("plain.npz", x_train=pixels, y_test=classes[::-1], y_train=classes[:, None])
    np.savez("hot.npz", images=pixels, labels=np.eye(9)[classes])
    Path("train.bin").write_bytes(
        b"".join(bytes([0, c]) + 3 * p.tobytes() for p, c in zip(pixels, classes, strict=True))
    )
    Path("train-images-idx3-ubyte").write_bytes(
        b"\0\0\x08\x03" + np.array([4, 32, 32], ">u4").tobytes() + pixels.tobytes()
    )
    Path("train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(b"\0\0\x08\x01\0\0\0\x04" + classes.tobytes()))
    for name in ("tree", "plain.npz", "hot.npz", "train.bin", "train-images-idx3-ubyte"):
        images = open_images(name, 4, 1, (0, 255) if name != "tree" else lambda *_: None)
        assert [30 * (3, 5, 7)[label] for label in images.read_labels(None).numbers] == [
            images.pixels(i).max() for i in range(4)
        ]


@pytest.mark.parametrize(
    ("arrays", "flags", "message"),
    [
        ({}, ["--labels"], "no arrays of 4 labels"),
        ({"labels": [1, 1, 1, 1]}, ["--labels"], "needs 2 to 1,000 classes"),
        ({"labels": [0.5, 1, 1, 0]}, ["--labels"], "not one class for each"),
        ({}, ["--penalty-every", "4"], "Add --r1 or --r2"),
        ({}, ["--r2", "-1"], "--r2 must be"),
    ],
)
def test_slips_are_named(arrays, flags, message, capsys):
    np.savez("data.npz", images=np.full((4, 8, 8), 200, np.uint8), **arrays)
    assert main(["train", *TINY, "--data", "data.npz", "--out", "run", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.filterwarnings("default::curvgan.CurvganWarning")
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], []),
        (["--loss-of-d", "-0.001"], []),
        (["--loss-of-d", "0.001"], ["saturated"]),
        (["--spread", "0.01"], ["collapsed"]),
        (["--modes", "4"], ["collapsed"]),
    ],
)
def test_an_ailing_run_is_told_once(flags, expected, capsys):
    Path("own.py").write_text(AILING)
    trained("--model", "own.py:build", "--steps", "150", *flags)
    said = capsys.readouterr().err
    assert [word for word in ("saturated", "collapsed") for _ in range(said.count(word))] == expected


def wager(width=3):
    G, D = (network.double() for network in curvgan.models.poisson(width=width))
    return curvgan.Game({"G": G, "D": D}, curvgan.losses.Wager(G, D), maximize="D"), G, G.collocation(140)


def test_the_poisson_residual_is_autograds():
    _, G, (points, on_edge) = wager()
    u = x = points.clone().requires_grad_()
    for layer in G.layers:
        u = layer(u if u is x else u.tanh())
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    laplacian = sum(torch.autograd.grad(slope[:, i].sum(), x, retain_graph=True)[0][:, i] for i in range(2))
    truth = points[:, 0].sin() * points[:, 1].cos()
    torch.testing.assert_close(G(points, on_edge), torch.where(on_edge, u[:, 0] - truth, laplacian + 2 * truth))
    assert torch.equal((points.abs().amax(1) - 2).abs() < 1e-12, on_edge)


@pytest.mark.parametrize("maximize", ["G", "D"])
def test_a_wagers_step_is_the_dense_solve_and_takes_no_product(maximize):
    game, G, batch = wager()
    game, G.layers[0].bias.requires_grad = game.replace(maximize=maximize), False
    start, J, size = (
        oracles.weights(game),
        oracles.dense_jacobian(game, *batch),
        sum(p.numel() for p in game.parameters("G")),
    )
    J[:size, :size] = J[size:, size:] = 0
    rates = torch.where(torch.arange(len(J)) < size, 8.0, 32.0).double()
    expected = torch.linalg.solve(torch.eye(len(J)) + rates[:, None] * J, -rates * oracles.field(game, *batch))
    info = curvgan.optim.CGD(game, lr={"G": 8.0, "D": 32.0}).step(*batch)
    assert oracles.error(oracles.weights(game) - start, expected) < 1e-11
    assert (info.products, info.converged) == (0, True)


class Centred(nn.Linear):
    def forward(self, x):
        return (y := super().forward(x).tanh()) - y.mean() / 2


@pytest.mark.parametrize("coupled", [Centred(2, 1), nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1))])
def test_a_wager_whose_rows_are_coupled_is_refused_or_iterated(coupled):
    G, x = nn.Linear(2, 1), torch.randn(6, 2)
    game = curvgan.Game({"G": G, "D": coupled}, curvgan.losses.Wager(G, coupled), maximize="D")
    with pytest.raises(curvgan.CurvganError, match="solver='cg'"):
        curvgan.optim.ACGD(game).step(x)
    assert curvgan.optim.ACGD(game, solver="cg").step(x).products
