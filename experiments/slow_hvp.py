"""The forum report's table for every backend, and both terms of each layer's double backward by each formula.

docs/why-slow.md reads the result.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import tyro
from rich.progress import track
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

import curvgan
from curvgan import studies
from curvgan.measure import interleaved
from curvgan.studies import Table, publish

EAGER_BACKENDS = [name for name in curvgan.BACKENDS if name != "compiled"]
PAIRS = {"small": curvgan.models.small, "dcgan-plain": curvgan.models.dcgan_plain}


def measure(name: str, batch_size: int, device: torch.device, rounds: int, backends: Sequence[str]) -> dict[str, float]:
    G, D = PAIRS[name]()
    G = G.to(device)
    D = D.to(device)
    noise = torch.randn(batch_size, *G.latent_shape, device=device)
    zeros = torch.zeros(batch_size, device=device)
    game = curvgan.Game({"G": G, "D": D}, lambda: F.binary_cross_entropy_with_logits(D(G(noise)), zeros), maximize="G")
    loss = game.loss()
    work: dict[str, Callable[[], object]] = {
        f"{player} backward": partial(torch.autograd.grad, loss, game.parameters(player), retain_graph=True)
        for player in "DG"
    }
    for backend in backends:
        point = game.linearize(backend=backend)
        work[f"product, {backend}"] = partial(point.block("G", "D").__matmul__, point.grad("D"))
    return interleaved(work, device, rounds=rounds)


class Layer(NamedTuple):
    """What the double backward of one convolution works on: its output's gradient, and a vector for each operand."""

    gradient: Tensor
    input_vector: Tensor
    weight_vector: Tensor
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    def swapped_input_term(self) -> Tensor:
        """PyTorch's formula until 2021: the weight's vector is the input, and the gradient is a dilated kernel."""
        vector = self.weight_vector.transpose(0, 1)
        kernel = self.gradient.transpose(0, 1)
        term = F.conv_transpose2d(vector, kernel, padding=self.padding, dilation=self.stride)
        return term.transpose(0, 1)

    def plain_input_term(self) -> Tensor:
        return F.conv_transpose2d(self.gradient, self.weight_vector, stride=self.stride, padding=self.padding)

    def swapped_weight_term(self) -> Tensor:
        """PyTorch's formula, then and now: the batch is the channels, and the gradient is a dilated kernel."""
        vector = self.input_vector.transpose(0, 1)
        kernel = self.gradient.transpose(0, 1)
        return F.conv2d(vector, kernel, padding=self.padding, dilation=self.stride).transpose(0, 1)

    def plain_weight_term(self) -> Tensor:
        """The ordinary kernel for a weight's gradient, which curvgan uses where the term is needed at all."""
        shape = self.weight_vector.shape
        return conv2d_weight(self.input_vector, shape, self.gradient, self.stride, self.padding)


TERMS: dict[str, Callable[[Layer], Tensor]] = {
    "input, swapped (torch 1.1)": Layer.swapped_input_term,
    "input, plain (today)": Layer.plain_input_term,
    "weight, swapped (1.1 and today)": Layer.swapped_weight_term,
    "weight, plain (curvgan)": Layer.plain_weight_term,
}


def layers_of(name: str, batch_size: int, device: torch.device) -> dict[str, Layer]:
    """Return the critic's convolutions, which are the layers that the report's product differentiates twice."""
    G, D = PAIRS[name]()
    layers: dict[str, Layer] = {}

    def note(path: str, module: nn.Conv2d, inputs: Sequence[Tensor], output: Tensor) -> None:
        shapes = (batch_size, *output.shape[1:]), (batch_size, *inputs[0].shape[1:]), module.weight.shape
        gradient, input_vector, weight_vector = (torch.randn(shape, device=device) for shape in shapes)
        layers[path] = Layer(gradient, input_vector, weight_vector, module.stride, tuple(map(int, module.padding)))

    for path, module in D.named_modules(prefix=f"{name} D"):
        if isinstance(module, nn.Conv2d):
            module.register_forward_hook(partial(note, path))
    D(G(torch.randn(1, *G.latent_shape)))
    return layers


def main(batch_size: int = 128, device: str = "cpu", quick: bool = False, out: Path = Path("out")) -> None:
    """Time both backward passes, the product d2f/dG dD . df/dD, and the terms of each of the critic's convolutions.

    Args:
        batch_size: The report used 128.
        device: cpu or cuda.
        quick: One round at batch 2 without compiling, to see that it runs.
        out: Where to write the figure and the numbers.
    """
    torch.manual_seed(0)
    place = torch.device(device)
    batch_size, rounds, backends = (2, 1, EAGER_BACKENDS) if quick else (batch_size, 5, curvgan.BACKENDS)
    times = {name: measure(name, batch_size, place, rounds, backends) for name in track(PAIRS, "products")}
    layers = {path: layer for name in PAIRS for path, layer in layers_of(name, batch_size, place).items()}
    terms = {
        path: interleaved({label: partial(term, layer) for label, term in TERMS.items()}, place, rounds=rounds)
        for path, layer in track(layers.items(), "terms")
    }

    figure, panels = studies.figure(1, 3, size=(15, 3.6))
    for axes, (name, own) in zip(panels, times.items(), strict=False):
        axes.barh(list(own)[::-1], list(own.values())[::-1])
        axes.set(title=name, xlabel="ms", xlim=(0, 1.05 * max(max(each.values()) for each in times.values())))
    for number, label in enumerate(TERMS):
        places = [row + 0.2 * (number - 1.5) for row in range(len(terms))]
        panels[2].barh(places, [own[label] for own in terms.values()], 0.2, label=label)
    panels[2].set_yticks(range(len(terms)), list(terms))
    panels[2].set(title="terms of the double backward", xlabel="ms", xscale="log", ylim=(len(terms) - 0.5, -0.5))
    figure.legend(loc="outside lower right", ncols=len(TERMS), frameon=False)

    small, plain = times.values()
    rows = [(key, f"{small[key]:,.1f}", f"{plain[key]:,.1f}", f"{plain[key] / small[key]:.1f}") for key in small]
    by_term = [(path, *(f"{ms:,.1f}" for ms in own.values())) for path, own in terms.items()]
    table = Table(("ms", *PAIRS, "ratio"), rows), Table(("ms", *TERMS), by_term)
    publish(out, "slow_hvp", figure, table, {"batch_size": batch_size, "ms": times, "terms": terms}, device)


if __name__ == "__main__":
    tyro.cli(main)
