import importlib
import json

import pytest

pytest.importorskip("tyro")


@pytest.mark.parametrize("name", ["toy_games", "ring", "poisson", "discriminator_step", "cyclegan", "slow_hvp"])
def test_quick_mode_writes_a_figure_and_its_numbers(name, tmp_path):
    workers = {"workers": 1} if name in ("toy_games", "ring", "poisson") else {}
    importlib.import_module(f"experiments.{name}").main(quick=True, out=tmp_path, **workers)
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / f"{name}.json").read_text(), parse_constant=pytest.fail)["results"]


@pytest.mark.parametrize(("name", "folder"), [("images", "images/defaults"), ("small_games", "gaussian")])
def test_quick_mode_writes_a_comparison(name, folder, tmp_path):
    importlib.import_module(f"experiments.{name}").main(quick=True, workers=1, out=tmp_path)
    assert {run["status"] for run in json.loads((tmp_path / folder / "compare.json").read_text())["runs"]} == {
        "finished"
    }
