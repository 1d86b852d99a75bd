"""A competitive physics-informed network, against Adam and Gauss-Newton on the plain residual, at equal wall time."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tyro
from torch import Tensor

import curvgan
from curvgan import studies
from curvgan.studies import Table, publish, run_jobs

Step = Callable[[float], object]  # Its argument is the share of the time that is used up.


def competitive(G: Any, D: Any, batch: tuple[Tensor, ...], rate: float) -> Step:
    game = curvgan.Game({"G": G, "D": D}, curvgan.losses.Wager(G, D), maximize="D")
    optimizer = curvgan.optim.ACGD(game, lr={"G": rate, "D": rate / 3}, beta=0.75, eps=1e-14)
    return lambda _: optimizer.step(*batch)


def adam(G: Any, _: Any, batch: tuple[Tensor, ...], rate: float) -> Step:
    """The rate falls a thousandfold over the run."""
    optimizer = torch.optim.Adam(G.parameters(), eps=1e-14, fused=True)

    def step(done: float) -> None:
        optimizer.param_groups[0]["lr"] = rate * 1e-3**done
        optimizer.zero_grad()
        G(*batch).square().mean().backward()
        optimizer.step()

    return step


def gauss_newton(G: Any, _: Any, batch: tuple[Tensor, ...], damping: float) -> Step:
    """Levenberg and Marquardt's method, solved in sample space too."""
    parameters = {name: parameter.detach() for name, parameter in G.named_parameters()}

    def residual(values: dict[str, Tensor], *row: Tensor) -> Tensor:
        return torch.func.functional_call(G, values, tuple(part[None] for part in row))[0]

    def step(_: float) -> None:
        nonlocal damping
        rows, r = torch.vmap(torch.func.grad_and_value(residual), (None, 0, 0))(parameters, *batch)
        J = torch.cat([piece.flatten(1) for piece in rows.values()], 1)
        u = torch.linalg.solve(J @ J.T + damping * torch.eye(len(r)), r)
        trial = {name: value - torch.tensordot(u, rows[name], 1) for name, value in parameters.items()}
        is_better = torch.func.functional_call(G, trial, batch).norm() < r.norm()
        damping = min(max(damping / 3 if is_better else damping * 2, 1e-15), 1e6)
        if is_better:
            G.load_state_dict(trial)

    return step


METHODS = {"competitive, ACGD": competitive, "Adam": adam, "Gauss-Newton": gauss_newton}


def run(job: tuple[str, float, float, int, int]) -> dict[str, Any]:
    method, setting, seconds, points, seed = job
    torch.manual_seed(seed)
    networks: Any = curvgan.models.poisson()
    G, D = (network.double() for network in networks)
    step = METHODS[method](G, D, G.collocation(points), setting)
    used = 0.0
    steps = 0
    curve = []
    for stage in range(1, 41):
        while used < seconds * stage / 40:
            start = time.perf_counter()
            step(used / seconds)
            used += time.perf_counter() - start
            steps += 1
        curve.append((used, G.error()))
    return {"method": method, "setting": setting, "steps": steps, "error": curve[-1][1], "curve": curve}


def main(
    seconds: float = 180,
    points: int = 300,
    seed: int = 0,
    quick: bool = False,
    workers: int = 2,
    out: Path = Path("out"),
) -> None:
    """The error is the relative L2 distance from the solution. A setting is a rate, or Gauss-Newton's first damping."""
    entrants = [("competitive, ACGD", 3e-2), ("Adam", 1e-2), ("Adam", 3e-2), ("Gauss-Newton", 1.0)]
    size = (1e-3, 16) if quick else (seconds, points)
    results = run_jobs(run, [(*entrant, *size, seed) for entrant in entrants], workers)
    figure, axes = studies.figure(size=(7, 3.8))
    for result in results:
        axes.semilogy(*zip(*result["curve"], strict=True), label=f"{result['method']}, {result['setting']:g}")
    axes.set(xlabel="seconds", ylabel="relative error")
    axes.legend()
    rows = [[r["method"], f"{r['setting']:g}", f"{r['steps']:,}", f"{r['error']:.1e}"] for r in results]
    publish(out, "poisson", figure, Table(("method", "setting", "steps", "error"), rows), results)


if __name__ == "__main__":
    tyro.cli(main)
