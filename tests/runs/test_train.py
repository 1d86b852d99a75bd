import json
import os
import shutil
import signal
from pathlib import Path
from typing import get_args

import pytest
import torch

pytest.importorskip("tyro")
from PIL import Image

from curvgan._cli.main import main
from curvgan._runs.loop.trainer import Trainer
from curvgan._runs.recipes.optimizers import NAMES
from curvgan._runs.settings.fields import LossName
from curvgan._runs.store.folder import RunFolder
from tests.helpers.runs import TINY, RING, train, metrics, assert_same_run

CONDITIONAL = f"{Path(__file__).parents[2]}/experiments/conditional_gan.py:build"
OWN = """
import random, torch, curvgan

def parts():
    G, D = torch.nn.Linear(2, 2), torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(2, 1))
    loss = lambda x: (D(G(torch.randn_like(x))) * random.random() - D(x)).sin().mean()
    return curvgan.Game({"$gen_^$": G, "_critic": D}, loss, maximize="$gen_^$")

def loader():
    return curvgan.Setup(parts(), torch.utils.data.DataLoader(torch.randn(12, 2), 4, shuffle=True))

def endless():
    return curvgan.Setup(parts(), (torch.randn(4, 2) for _ in iter(int, 1)))

def holes():
    return curvgan.Setup(parts(), [torch.ones(4, 2), torch.full((4, 2), torch.nan)])

def spoiled():
    return curvgan.Setup(parts(), [torch.ones(4, 2)] * 2 + [torch.full((4, 2), torch.nan)] * 20)
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(OWN)








@pytest.mark.parametrize(
    "flags",
    [
        [*TINY, "--ema", "0.5", "--critic-steps", "2", "--loss", "wgan-gp", "--betas", "0", "0.9"],
        [*TINY, "--optimizer", "acgd", "--lr-g", "1e-5"],
        ["--model", "own.py:loader", "--optimizer", "optimistic"],
        ["--model", "own.py:endless", "--optimizer", "sga", "--player-lr", "_critic", "0.01"],
    ],
)
def test_a_run_resumes_bit_for_bit_with_or_without_its_flags(flags):
    assert train("whole", 7, *flags) == train("parts", 4, *flags) == train("parts", 5, *flags, "--resume") == 0
    os.chdir("parts")
    assert train(".", 7, "--resume") == 0
    assert_same_run(".", "../whole")
    assert [line["step"] for line in metrics(".")] == [1, 2, 3, 4, 5, 6, 7]


def test_a_kill_in_the_middle_of_a_write_loses_only_the_last_steps(monkeypatch):
    train("whole", 5, *RING)
    save = torch.save

    def dying(state, file):
        if state["step"] == 4:
            file.write(b"half"), file.flush()
            shutil.copytree("victim", "killed")
        save(state, file)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", dying)
        train("victim", 5, *RING, "--checkpoint-every", "2")
    with open("killed/metrics.jsonl", "a") as file:
        file.write('{"step": 5, "los')
    assert main(["train", "--out", "killed", "--resume"]) == 0
    assert_same_run("killed", "whole")


def test_ctrl_c_saves_first(monkeypatch):
    advance = Trainer.advance

    def interrupted(self, **options):
        if self.step == 2:
            signal.raise_signal(signal.SIGINT)
        return advance(self, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "advance", interrupted)
        assert train("run", 9, *RING) == 130
    train("short", 3, *RING)
    assert_same_run("run", "short")


@pytest.mark.filterwarnings("ignore:A batch gave")
def test_batches_that_are_not_finite_lose_nothing(capsys):
    assert train("holes", 3, "--model", "own.py:holes") == 0
    assert [line["skipped_batches"] for line in metrics("holes")] == [0, 1, 1]
    assert train("spoiled", 9, "--model", "own.py:spoiled") == 1
    assert "10 batches in a row" in capsys.readouterr().err
    train("short", 2, "--model", "own.py:spoiled")
    assert_same_run("spoiled", "short")


def test_a_run_is_overwritten_only_when_asked(capsys):
    train("run", 2, *RING)
    Path("run/notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    for flags in (RING, ["--resume", "--lr", "1"], ["--overwrite", "--data", "missing"], ["--resume", "--steps", "1"]):
        assert train("run", 3, *flags) == 2
    with RunFolder(Path("run")).locked():
        assert train("run", 3, "--resume") == 1
    assert {path: path.read_bytes() for path in before} == before
    assert train("run", 1, *RING, "--overwrite") == 0
    assert (len(metrics("run")), os.listdir("run/samples")) == (1, ["step_0000001.png"])
    assert Path("run/notes.txt").exists()


@pytest.mark.filterwarnings("ignore:The solve stopped")
@pytest.mark.parametrize(
    "flags",
    [*(["--optimizer", n] for n in NAMES), *(["--loss", n, "--r1", "1"] for n in get_args(LossName))],
)
def test_every_optimizer_and_loss_trains(flags, monkeypatch):
    monkeypatch.setattr("curvgan._runs.loop.training._Writer.draw", lambda _: None)
    assert train("run", 2, *RING, *flags) == 0
    first, second = metrics("run")
    assert first["losses"] != second["losses"]
    assert min(first["gradient_norms"].values()) > 0


def test_a_folder_of_images_gives_a_whole_run_folder():
    pytest.importorskip("tensorboard")
    for domain in ("trainA", "trainB"):
        Path("photos", domain).mkdir(parents=True)
        Image.new("RGB", (20, 30), "red").save(Path("photos", domain, "a.JPG"))
    for model in ("dcgan", "cyclegan"):
        assert train(model, 1, *TINY, "--model", model, "--data", "photos", "--tensorboard") == 0
        assert len(RunFolder(Path(model)).own_files()) == 7


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gamma", "1"], "--gamma does not apply"),
        (["--optimizer", "acgd", "--base", "sgd"], "--base does not apply"),
        (["--optimizer", "acgd", "--rtol", "2"], "rtol must be"),
        (["--lr", "-1"], "lr must be"),
        (["--player-lr", "E", "1"], "Unknown player 'E'"),
        (["--image-size", "28"], "Choose one of (16, 32, 64, 128)"),
        (["--model", "dcgan", "--data", "ring"], "go with --model mlp"),
        (["--model", "own.py:loader", "--loss", "hinge"], "--loss does not apply"),
        (["--ema", "1"], "--ema must be"),
        (["--resume"], "no run in"),
    ],
)
def test_a_wrong_flag_leaves_no_folder(flags, message, capsys):
    assert train("run", 1, *flags) == 2
    assert message in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.parametrize("content", [b"", b"PK\3\4 half a file"])
def test_a_damaged_checkpoint_is_named(content, capsys):
    train("run", 1, *RING)
    Path("run/checkpoint.pt").write_bytes(content)
    assert train("run", 2, "--resume") == 1
    assert "checkpoint.pt is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", [["train", "--steps", "1"], ["hvp", "--repeats", "1"], ["profile"], ["check"], ["spectrum", "--k", "1"]]
)
def test_the_conditional_gan_runs_through(command):
    assert main([*command, "--model", CONDITIONAL, "--batch-size", "2"]) == 0


@pytest.mark.cuda
def test_training_on_a_gpu():
    assert train("run", 2, *TINY, "--device", "cuda", "--optimizer", "acgd", "--ema", "0.9") == 0
    assert train("run", 3, "--resume", "--device", "cpu") == 0
