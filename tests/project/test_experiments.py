import importlib
import json
from pathlib import Path

import pytest
import torch

pytest.importorskip("tyro")


WITH_WORKERS = "toy_games", "ring", "unrolled_ring", "poisson"


@pytest.mark.parametrize("name", [*WITH_WORKERS, "discriminator_step", "cyclegan", "slow_hvp"])
def test_quick_mode_writes_a_figure_and_its_numbers(name, tmp_path):
    workers = {"workers": 1} if name in WITH_WORKERS else {}
    importlib.import_module(f"experiments.{name}").main(quick=True, out=tmp_path, **workers)
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / f"{name}.json").read_text(), parse_constant=pytest.fail)["results"]


@pytest.mark.parametrize(("name", "folder"), [("images", "images/defaults"), ("small_games", "gaussian")])
def test_quick_mode_writes_a_comparison(name, folder, tmp_path):
    importlib.import_module(f"experiments.{name}").main(quick=True, workers=1, out=tmp_path)
    assert {run["status"] for run in json.loads((tmp_path / folder / "compare.json").read_text())["runs"]} == {
        "finished"
    }


def test_the_notebook_goes_the_whole_way(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    text = (Path(__file__).parents[2] / "experiments/paper.ipynb").read_text(encoding="utf-8")
    notebook = nbformat.reads(text.replace("QUICK = False", "QUICK = True"), as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    shown = [output.data for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output]
    assert sum("image/png" in own or "<img" in own.get("text/html", "") for own in shown) == 6
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert ("18/18" in printed, "Warning" in printed, "\x1b" in printed) == (True, False, False)
    out = tmp_path / "out/paper"
    assert {path.stem for path in out.glob("*.pdf")} == {
        "profile",
        "curves",
        "rates",
        "sensitivity",
        "samples",
        "density",
    }
    runs = json.loads((out / "comparison/compare.json").read_text())["runs"]
    assert [run["status"] for run in runs] == ["finished"] * 2 * (3 + 3 * 2)


@pytest.mark.parametrize("model", ["small", "dcgan-plain"])
def test_the_old_and_the_new_formulas_give_the_terms_of_pytorchs_double_backward(model):
    slow_hvp = importlib.import_module("experiments.slow_hvp")
    for layer in slow_hvp.layers_of(model, 2, torch.device("cpu")).values():
        x, weight = (torch.zeros_like(own, requires_grad=True) for own in (layer.input_vector, layer.weight_vector))
        output = torch.nn.functional.conv2d(x, weight, None, layer.stride, layer.padding)
        first = torch.autograd.grad(output, (x, weight), layer.gradient, create_graph=True)
        of_input, of_weight = torch.autograd.grad(first, (x, weight), (layer.input_vector, layer.weight_vector))
        for label, term in slow_hvp.TERMS.items():
            torch.testing.assert_close(term(layer), of_input if "input" in label else of_weight, rtol=1e-3, atol=1e-3)
