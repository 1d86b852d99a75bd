"""The trainer without a run folder."""

import pytest
import torch

import curvgan

pytest.importorskip("tyro")

from curvgan.studies import Settings, builtin_trainer


def test_it_trains_and_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = builtin_trainer(Settings(data="ring", optimizer="consensus"))
    before = trainer.sample()
    assert [trainer.advance()["step"] for _ in range(2)] == [1, 2]
    assert not torch.equal(trainer.sample(), before)
    assert list(tmp_path.iterdir()) == []


def test_it_starts_from_stored_weights(tmp_path):
    G, _ = curvgan.models.mlp(width=4)
    torch.save({"G": G.state_dict()}, tmp_path / "weights.pt")
    trainer = builtin_trainer(Settings(data="ring", width=4, seed=123, init_from=str(tmp_path / "weights.pt")))
    torch.testing.assert_close(trainer.game.members["G"].state_dict(), G.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"model": "dcgn"}, "not a built-in GAN. Choose one of dcgan"),
        ({"r1": -1}, "r1 must be a finite number, zero or more"),
        ({"ema": 2}, "ema must be from 0 up to 1"),
        ({"batch_size": 0}, "batch-size"),
    ],
)
def test_it_refuses_what_train_refuses(mistake, message):
    with pytest.raises(curvgan.CurvganError, match=message):
        builtin_trainer(Settings(data="ring", **mistake))
