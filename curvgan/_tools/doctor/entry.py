"""Runs the doctor's trials, and judges each."""

import copy
import math
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from curvgan._core.errors import DisagreementWarning, NoMachineCodeWarning, UnsupportedError
from curvgan._kernels.building import described_compiler
from curvgan._runs.loop.in_memory import builtin_trainer
from curvgan._runs.model.weights import weights_of
from curvgan._runs.recipes.building import device_named
from curvgan._runs.settings.fields import Settings
from curvgan._runs.store.folder import RunFolder
from curvgan._runs.store.formats import read_checkpoint
from curvgan._tools.doctor.networks import Networks, flat
from curvgan._tools.doctor.report import Checkup, Diagnosis
from curvgan._tools.doctor.tasks import Task, tasks
from curvgan._tools.profiler.entry import profile
from curvgan._torch import cuda_graphs
from curvgan._torch.private.trees import tensors_in
from curvgan._torch.undo.snapshot import Snapshot
from curvgan.measure import environment, interleaved, relative_error, timed

Examine = Callable[[torch.device, Checkup], None]

_EAGER_TURNS = 2
_COMPILED_TURNS = 6  # Code is compiled in the second or third turn, and its random draws are captured one turn later.
_TIMED_ROUNDS = 3
_MOST_ALLOWED = 0.2


def _compared(task: Task, device: torch.device, finding: Checkup) -> None:
    """Compare a task with plain PyTorch. Each turn has new weights and a new batch, which exposes a stale replay."""
    reference = Networks(torch.device("cpu"), torch.float64, drops=task.drops)
    stock, own = (Networks(device, torch.float32, drops=task.drops) for _ in range(2))
    reference.take_masks_from(stock)
    exactly = task.plain(reference)
    plainly = task.plain(stock)
    ours = task.ours(own)
    errors = []
    stock_errors = []
    for turn in range(_COMPILED_TURNS if task.is_compiled else _EAGER_TURNS):
        stock.renew(turn)
        plain = plainly()
        reference.renew(turn)
        expected = exactly()
        own.renew(turn)
        replays = cuda_graphs.Captured.replays
        found, call_ms = timed(ours, device)
        errors.append(_largest_error(found, expected))
        stock_errors.append(_largest_error(plain, expected))
        finding.first_call_s = finding.first_call_s or call_ms / 1e3
        if task.is_compiled and cuda_graphs.has_graphs(device):
            finding.replays = cuda_graphs.Captured.replays - replays
    # TF32 alone can move a result by several per cent, so plain PyTorch's own error sets the scale.
    finding.error = max(errors)
    finding.allowed = max(task.least_allowed, min(5 * max(stock_errors), _MOST_ALLOWED))
    if finding.error <= finding.allowed:
        ms = interleaved({"ours": ours, "plain": plainly}, device, rounds=_TIMED_ROUNDS, warmup=0)
        finding.ms = ms["ours"]
        finding.speedup = ms["plain"] / ms["ours"]


def _largest_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    errors = [relative_error(*pair) for pair in zip(found, expected, strict=True)]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def _profiled(device: torch.device, finding: Checkup) -> None:
    (networks := Networks(device, torch.float32)).renew(0)
    report = profile(networks.game, networks.real, networks.noise, backend="fast", repeats=1).to_dict()
    finding.error = 1 - report["attributed_fraction"]
    finding.allowed = 0.1
    finding.ms = report["total_ms"]


def _resumed(device: torch.device, finding: Checkup) -> None:
    settings = Settings(data="ring", optimizer="acgd", ema=0.9, device=str(device))
    whole = builtin_trainer(settings)
    second = builtin_trainer(settings)
    start = copy.deepcopy(weights_of(whole.game))
    with tempfile.TemporaryDirectory() as path:
        whole.advance()
        (folder := RunFolder(Path(path))).write_state(folder.checkpoint, whole.state())
        second.load(read_checkpoint(folder.checkpoint))
    for trainer in (whole, second):
        trainer.advance()
    moves = [flat(tensors_in(weights_of(trainer.game))) - flat(tensors_in(start)) for trainer in (second, whole)]
    finding.error = relative_error(*moves)
    finding.allowed = 1e-3


def trials(compile: bool) -> dict[str, Examine]:
    compared = {name: partial(_compared, task) for name, task in tasks().items() if compile or not task.is_compiled}
    return {**compared, "profiler": _profiled, "resuming": _resumed}


def _finding_of(name: str, trial: Examine, device: torch.device) -> Checkup:
    finding = Checkup(name)
    with Snapshot(device=device), torch.enable_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            trial(device, finding)
        except Exception as error:
            finding.status = "unavailable" if isinstance(error, UnsupportedError) else "failed"
            finding.messages.append(f"{type(error).__name__}: {error}")
    finding.messages += dict.fromkeys(str(own.message) for own in caught if issubclass(own.category, UserWarning))
    kinds = {own.category for own in caught}
    # If curvgan itself has dropped wrong code, the results are right, but that must be reported all the same.
    if DisagreementWarning in kinds or not (finding.error or 0) <= (finding.allowed or 0):
        finding.status = "wrong"
    elif finding.status == "ok" and (NoMachineCodeWarning in kinds or finding.replays == 0):
        finding.status = "unavailable"
    if finding.replays == 0:
        finding.messages.append("No CUDA graph was replayed.")
    if finding.error is not None and not math.isfinite(finding.error):
        finding.error = None
    return finding


def doctor(
    device: torch.device | str | None = None,
    *,
    compile: bool = True,
    tell: Callable[[str, float], None] = lambda *_: None,
) -> Diagnosis:
    """Try curvgan on this machine, against plain PyTorch in float64 on the CPU.

    It runs every backend, optimizer steps, a gradient penalty, the profiler and a resumed run on small networks.

    Args:
        device: The device to try. By default it is the GPU, if there is one.
        compile: Also try the compiled parts, which take most of the few minutes.
        tell: Gets each trial's name and the fraction that is done, for a progress bar.

    Returns:
        A report to print. Its ``ok`` says whether all results were right.

    Examples:
        >>> curvgan.doctor("cpu", compile=False).ok
        True
    """
    place = device_named(str(device or torch.accelerator.current_accelerator(check_available=True) or "cpu"))
    due = trials(compile)
    findings: list[Checkup] = []
    for name, trial in due.items():
        tell(name, len(findings) / len(due))
        findings.append(_finding_of(name, trial, place))
    return Diagnosis(environment(place) | {"compiler": described_compiler() if place.type == "cpu" else None}, findings)
