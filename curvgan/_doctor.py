"""``curvgan.doctor``: tries the package on one device, against plain PyTorch in float64 on the CPU."""

import copy
import math
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curvgan import losses, optim
from curvgan._backends import BACKENDS
from curvgan._compiler.entry import compile as compile_loss
from curvgan._errors import UnsupportedError
from curvgan._game.game import Game
from curvgan._profiler.measure import profile
from curvgan._rules import fast_double_backward
from curvgan._state.snapshot import Snapshot
from curvgan._text import Block, Report, Table, milliseconds, number
from curvgan._torch_internals import tensors_in
from curvgan._training.building import device_named
from curvgan._training.builtin import builtin_trainer
from curvgan._training.folder import RunFolder
from curvgan._training.settings import Settings
from curvgan._training.stored import read_checkpoint
from curvgan._training.weights import weights_of
from curvgan.measure import environment, interleaved, relative_error

_RATE, _GAMMA, _REPEATS = 0.1, 0.01, 5


@dataclass
class Finding:
    name: str
    status: str  # ok, wrong, failed, or unavailable
    error: float | None = None
    allowed: float | None = None
    ms: float | None = None
    speedup: float | None = None  # over plain PyTorch on the same device
    first_call_s: float | None = None
    messages: list[str] = field(default_factory=list)


@dataclass(repr=False)
class Diagnosis(Report):
    """The result of ``curvgan.doctor``. A part that is unavailable, as for want of a compiler, leaves it ``ok``."""

    environment: dict[str, Any]
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return all(finding.status in ("ok", "unavailable") for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": 1, "ok": self.ok, **asdict(self)}

    def _blocks(self, full: bool) -> Iterator[Block]:
        yield "{hardware} ({device}), torch {torch}, Python {python}, {system}".format(**self.environment)
        rows = [
            [
                f.name,
                f.status,
                number(f.error, ".0e"),
                number(f.allowed, ".0e"),
                milliseconds(f.ms),
                number(f.speedup, ".2f", "x"),
            ]
            for f in self.findings
        ]
        yield Table(("", "result", "error", "allowed", "ms", "on plain"), rows, labels=2)
        yield from (f"{finding.name}: {message}" for finding in self.findings for message in finding.messages)
        yield "No result is wrong." if self.ok else "Something is wrong. Please report it, with the file from --json."


class _Networks:
    """A small DCGAN with smooth activations, so that no gate flips between two precisions."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        torch.default_generator.manual_seed(0)
        up = [
            nn.ConvTranspose2d(16, 64, 4),
            nn.BatchNorm2d(64),
            nn.SiLU(),
            nn.ConvTranspose2d(64, 32, 4, 2, 1),
            nn.SiLU(),
        ]
        down = [nn.Conv2d(3, 32, 3, 1, 1), nn.SiLU(), nn.Conv2d(32, 64, 4, 2, 1), nn.BatchNorm2d(64), nn.SiLU()]
        self.G = nn.Sequential(*up, nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh()).to(device, dtype)
        self.D = nn.Sequential(*down, nn.Flatten(), nn.Linear(64 * 64, 1)).to(device, dtype)
        self.batch = [t.to(device, dtype) for t in (torch.randn(32, 3, 16, 16), torch.randn(32, 16, 1, 1))]
        self.vectors = torch.randn(2, sum(p.numel() for p in self.D.parameters())).to(device, dtype)
        self.game = Game({"G": self.G, "D": self.D}, self.loss, maximize="G", distributed=False)

    def loss(self, real: Tensor, noise: Tensor) -> Tensor:
        return losses.minimax(self.D(real).to(real), self.D(self.G(noise)).to(real))

    def penalised(self, real: Tensor) -> Tensor:
        real = real.detach().requires_grad_()
        scores = self.D(real)
        (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        return F.softplus(-scores).mean() + slope.square().sum() / len(real)

    def moving(self, step: Callable[[], object]) -> Callable[[], Tensor]:
        """A function that takes the step from the same weights each time, and returns the move."""
        parameters = self.game.parameters()
        start = [parameter.detach().clone() for parameter in parameters]

        def move() -> Tensor:
            with torch.no_grad():
                for parameter, value in zip(parameters, start, strict=True):
                    parameter.copy_(value)
            step()
            return _flat(parameters).detach() - _flat(start)

        return move


Work = Callable[[_Networks], Callable[[], Tensor]]


def _flat(tensors: Any) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _alternately(n: _Networks, product: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
    """Two vectors in turn, so that a replay which ignored its input would show."""
    return lambda: torch.cat([product(vector) for vector in n.vectors])


def _plain_product(n: _Networks) -> Callable[[], Tensor]:
    gradient = _flat(torch.autograd.grad(n.loss(*n.batch), list(n.D.parameters()), create_graph=True))
    G = list(n.G.parameters())
    return _alternately(n, lambda v: -_flat(torch.autograd.grad(gradient, G, v, retain_graph=True)))


def _product(backend: str, n: _Networks, cast: bool = False) -> Callable[[], Tensor]:
    with torch.autocast(n.vectors.device.type, torch.bfloat16, enabled=cast):
        return _alternately(n, n.game.linearize(*n.batch, backend=backend).block("G", "D"))


def _plain_step(n: _Networks) -> Callable[[], Tensor]:
    parameters, count = n.game.parameters(), len(list(n.G.parameters()))

    def step() -> None:
        gradients = torch.autograd.grad(n.loss(*n.batch), parameters, create_graph=True)
        corrections = torch.autograd.grad(_flat(gradients).square().sum() / 2, parameters)
        with torch.no_grad():
            for place, (parameter, g, c) in enumerate(zip(parameters, gradients, corrections, strict=True)):
                parameter -= _RATE * ((-g if place < count else g) + _GAMMA * c)

    return n.moving(step)


def _step(compiled: bool, n: _Networks) -> Callable[[], Tensor]:
    optimizer = optim.Consensus(n.game, torch.optim.SGD(n.game.parameters(), _RATE), gamma=_GAMMA)
    if compiled:
        optimizer.compile()
    return n.moving(partial(optimizer.step, *n.batch))


def _penalty(wrap: Callable[[Any], Any], n: _Networks) -> Callable[[], Tensor]:
    loss = wrap(n.penalised)
    return lambda: _flat(torch.autograd.grad(loss(n.batch[0]), list(n.D.parameters())))


def _compared(ours: Work, plain: Work, least: float, device: torch.device, finding: Finding) -> None:
    expected = plain(_Networks(torch.device("cpu"), torch.float64))()
    stock, start = plain(_Networks(device, torch.float32)), time.perf_counter()
    work = ours(_Networks(device, torch.float32))
    results = [work()]
    finding.first_call_s = time.perf_counter() - start
    results += [work() for _ in range(3)]  # later calls are the ones that a CUDA graph replays
    # TF32 alone can move a result by several per cent, so plain PyTorch's own error sets the scale.
    finding.allowed = max(least, min(5 * relative_error(stock(), expected), 0.2))
    finding.error = max(
        (relative_error(result, expected) for result in results), key=lambda e: math.isnan(e) * 1e99 or e
    )
    ms = interleaved({"ours": work, "plain": stock}, device, rounds=_REPEATS, warmup=0)
    finding.ms, finding.speedup = ms["ours"], ms["plain"] / ms["ours"]


def _profiled(device: torch.device, finding: Finding) -> None:
    networks = _Networks(device, torch.float32)
    report = profile(networks.game, *networks.batch, backend="fast", repeats=1).to_dict()
    finding.error, finding.allowed, finding.ms = 1 - report["attributed_fraction"], 0.1, report["total_ms"]


def _resumed(device: torch.device, finding: Finding) -> None:
    settings = Settings(data="ring", optimizer="acgd", ema=0.9, device=str(device))
    whole, second = builtin_trainer(settings), builtin_trainer(settings)
    start = copy.deepcopy(weights_of(whole.game))
    with tempfile.TemporaryDirectory() as path:
        whole.advance()
        (folder := RunFolder(Path(path))).write_state(folder.checkpoint, whole.state())
        second.load(read_checkpoint(folder.checkpoint))
    for trainer in (whole, second):
        trainer.advance()
    moves = [_flat(tensors_in(weights_of(trainer.game))) - _flat(tensors_in(start)) for trainer in (second, whole)]
    finding.error, finding.allowed = relative_error(*moves), 1e-3


def _trials(compile: bool) -> dict[str, Callable[[torch.device, Finding], None]]:
    plain_penalty = partial(_penalty, lambda loss: loss)
    compared: dict[str, tuple[Work, Work, float]] = {
        **{f"products, {b}": (partial(_product, b), _plain_product, 2e-2 if b[:2] == "fi" else 2e-3) for b in BACKENDS},
        "products under autocast": (partial(_product, "fast", cast=True), _plain_product, 0.2),
        "step": (partial(_step, False), _plain_step, 2e-3),
        "step, compiled": (partial(_step, True), _plain_step, 2e-3),
        "penalty": (partial(_penalty, fast_double_backward()), plain_penalty, 2e-3),
        "penalty, compiled": (partial(_penalty, compile_loss), plain_penalty, 2e-3),
    }
    trials = {name: partial(_compared, *how) for name, how in compared.items() if compile or "compiled" not in name}
    return {**trials, "profiler": _profiled, "resuming": _resumed}


def doctor(
    device: Any = None, *, compile: bool = True, tell: Callable[[str, float], None] = lambda *_: None
) -> Diagnosis:
    """Try every backend, a step, a penalty, the profiler and a resume. The result prints, and has ``ok``.

    Args:
        device: By default the GPU, if there is one.
        compile: Also try the compiled parts, which take most of the few minutes.
    """
    place = device_named(str(device or torch.accelerator.current_accelerator(check_available=True) or "cpu"))
    trials, findings = _trials(compile), list[Finding]()
    for name, trial in trials.items():
        tell(name, len(findings) / len(trials))
        findings.append(finding := Finding(name, "ok"))
        with Snapshot(device=place), torch.enable_grad(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                trial(place, finding)
                finding.status = "ok" if (finding.error or 0) <= (finding.allowed or 0) else "wrong"
            except Exception as error:
                finding.status = "unavailable" if isinstance(error, UnsupportedError) else "failed"
                finding.messages.append(f"{type(error).__name__}: {error}")
        finding.messages += dict.fromkeys(str(w.message) for w in caught if issubclass(w.category, UserWarning))
        if finding.error is not None and not math.isfinite(finding.error):
            finding.error = None
    return Diagnosis(environment(place), findings)
