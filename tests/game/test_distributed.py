import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch


def torchrun(*words):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = sys.executable, *launcher, "-m", *map(str, words)
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, env=os.environ | loopback, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_users_game_on_two_ranks():
    assert torchrun("tests.helpers.two_ranks").count("is done") == 2


def test_a_compiled_network_under_ddp():
    assert torchrun("tests.helpers.two_compiled_ranks").count("is done") == 2


def test_two_ranks_train_as_one_process_does(tmp_path):
    pytest.importorskip("tyro")
    from curvgan._cli.main import main

    flags = "train", "--data", "ring", "--batch-size", "8", "--dtype", "float64", "--optimizer", "acgd", "--steps", "3"
    assert torchrun("curvgan", *flags, "--out", tmp_path / "two").count("Finished") == 1
    main([*flags, "--out", str(tmp_path / "one")])
    one, two = (torch.load(tmp_path / name / "checkpoint.pt", weights_only=True)["players"] for name in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=1e-9, atol=1e-12)
    assert [json.loads(line)["step"] for line in (tmp_path / "two" / "metrics.jsonl").read_text().splitlines()] == [
        1,
        2,
        3,
    ]


def test_two_ranks_resume_a_model_that_keeps_its_place_in_the_data(tmp_path):
    pytest.importorskip("tyro")
    from tests.helpers.runs import MODEL

    (tmp_path / "own.py").write_text(MODEL.format(batches="partial(next, cycle(DATA.split(4)))"))
    flags = "curvgan", "train", "--model", f"{tmp_path}/own.py:build", "--optimizer", "simultaneous", "--out"
    torchrun(*flags, tmp_path / "whole", "--steps", 5)
    torchrun(*flags, tmp_path / "parts", "--steps", 3)
    torchrun(*flags, tmp_path / "parts", "--steps", 5, "--resume")
    ends = [torch.load(tmp_path / name / "checkpoint.pt", weights_only=True)["players"] for name in ("whole", "parts")]
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_training_frees_its_process_group_before_the_interpreter_shuts_down(tmp_path):
    pytest.importorskip("tyro")
    assert torchrun("tests.helpers.freed_group", "--out", tmp_path).count("is freed") == 2
