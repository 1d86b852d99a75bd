import json
import subprocess
import sys

import pytest

pytest.importorskip("tyro")
from curvgan._cli.main import main

OWN_GAME = """
import torch, curvgan

def build(batch_size, dtype):
    G, D = torch.nn.Linear(2, 3, dtype=dtype), torch.nn.Linear(3, 1, dtype=dtype)
    game = curvgan.Game({"[bold]G": G, "D": D}, lambda z: D(G(z).tanh()).square().mean(), maximize="D")
    return game, (torch.randn(batch_size, 2, dtype=dtype),)

def detached():
    G, D = torch.nn.Linear(2, 3), torch.nn.Linear(3, 1)
    return curvgan.Game({"G": G, "D": D}, lambda z: D(G(z).detach()).sum(), maximize="G"), torch.ones(2)

def crashes():
    return 1 / 0

def wrong():
    return 3
"""


@pytest.fixture
def own(tmp_path):
    path = tmp_path / "my gäme.py"
    path.write_text(OWN_GAME, encoding="utf-8-sig", newline="\r\n")
    return path


def test_hvp_runs_a_users_game(own, tmp_path, capsys):
    result = tmp_path / "new" / "hvp.json"
    assert main(["hvp", "--model", f"{own}:build", "--batch-size", "5", "--repeats", "1", "--json", str(result)]) == 0
    assert "Block ([bold]G, D)" in capsys.readouterr().out
    report = json.loads(result.read_text())
    assert (report["batch_size"], report["parameters"]) == (5, {"[bold]G": 9, "D": 4})
    rows = [row for block in report["blocks"] for row in block["backends"]]
    assert [row["backend"] for row in rows] == 2 * ["autograd", "func", "finite-difference", "fast"]
    assert all(row["relative_error"] < 1e-2 and row["product_ms"] > 0 and row["peak_bytes"] > 0 for row in rows)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--model", "dcgam"], 2, "Unknown model 'dcgam'"),
        (["--model", "missing.py:build"], 2, "no file missing.py"),
        (["--model", "{own}:biuld"], 2, "It defines: build, detached, crashes, wrong"),
        (["--model", "{own}:wrong"], 2, "Return (game, batch)"),
        (["--model", "{own}:crashes"], 1, "ZeroDivisionError: division by zero ("),
        (["--batch-size", "0"], 2, "at least 1"),
        (["--batch-size", "100000"], 2, "2048 images"),
        (["--device", "gpu"], 2, "Unknown device"),
        (["--device", "cuda:99"], 2, "no device cuda:99"),
        (["--json", "."], 2, "is a folder"),
    ],
)
def test_a_slip_gets_one_line_and_a_status(flags, status, message, own, capsys):
    assert main(["hvp", *(flag.format(own=own) for flag in flags)]) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_profile_writes_every_output(own, tmp_path, capsys):
    files = {flag: tmp_path / name for flag, name in (("--json", "p.json"), ("--plot", "p.png"), ("--trace", "t.json"))}
    flags = [str(word) for pair in files.items() for word in pair]
    assert main(["profile", "--model", f"{own}:build", "--block", "all", *flags]) == 0
    assert "[bold]G Linear" in capsys.readouterr().out
    report = json.loads(files["--json"].read_text())
    assert (report["backend"], report["compared"][0]["backend"], report["block"]) == ("autograd", "fast", None)
    assert files["--plot"].read_bytes().startswith(b"\x89PNG")
    assert json.loads(files["--trace"].read_text())["traceEvents"]


@pytest.mark.parametrize("flags", [["--block", "G"], ["--backend", "quick"], ["--plot", "chart.txt"]])
def test_profile_refuses_bad_flags(flags, own, capsys):
    assert main(["profile", "--model", f"{own}:build", *flags]) == 2
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(("function", "status"), [("build", 0), ("detached", 1)])
def test_check_exits_with_its_verdict(function, status, own, tmp_path):
    assert main(["check", "--model", f"{own}:{function}", "--json", str(tmp_path / "check.json")]) == status
    assert json.loads((tmp_path / "check.json").read_text())["ok"] is (status == 0)


@pytest.mark.parametrize("command", ["profile", "check"])
def test_cyclegan_works_with(command):
    assert main([command, "--model", "cyclegan", "--batch-size", "1", "--backend", "fast"]) == 0


def test_the_module_runs_and_bad_usage_exits_with_two():
    result = subprocess.run([sys.executable, "-m", "curvgan", "hvp", "--dtype", "int8"], capture_output=True, text=True)
    assert result.returncode == 2
    assert "int8" in result.stderr


def test_importing_loads_no_plotting_or_command_line_package():
    code = "import curvgan, sys; print([m for m in ('tyro', 'matplotlib', 'rich', 'PIL') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
