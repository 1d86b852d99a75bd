"""Networks on graphs, clouds of points, spectrograms and sequences."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.families.parts import Family, leaky


class Messages(nn.Module):
    """Each node adds up what its neighbours send it."""

    def __init__(self, width: int, edges: Tensor) -> None:
        super().__init__()
        self.edges = nn.Buffer(edges)
        self.message = nn.Linear(2 * width, width)
        self.update = nn.Linear(width, width)

    def forward(self, nodes: Tensor) -> Tensor:
        senders, receivers = self.edges
        messages = F.silu(self.message(torch.cat([nodes[senders], nodes[receivers]], 1)))
        return nodes + self.update(torch.zeros_like(nodes).index_add(0, receivers, messages) / 8).tanh()


def graph() -> Family:
    edges = torch.randint(768, (2, 6144))

    def network(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(inputs, 32), *(Messages(32, edges) for _ in range(3)), nn.Linear(32, outputs))

    return Family(network(16, 6), network(6, 1), torch.randn(768, 6), torch.randn(768, 16))


class Strongest(nn.Module):
    def forward(self, points: Tensor) -> Tensor:
        return points.max(dim=1).values


def cloud() -> Family:
    """The critic takes a maximum over 1,024 points."""
    G = nn.Sequential(nn.Linear(32, 128), leaky(), nn.Linear(128, 3 * 1024), nn.Unflatten(1, (1024, 3)))
    per_point = nn.Linear(3, 32), leaky(), nn.Linear(32, 64), leaky(), nn.Linear(64, 128), leaky()
    D = nn.Sequential(*per_point, Strongest(), nn.Linear(128, 64), leaky(), nn.Linear(64, 1))
    return Family(G, D, torch.randn(16, 1024, 3), torch.randn(16, 32))


class Spectrogram(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.window = nn.Buffer(torch.hann_window(size))

    def forward(self, sound: Tensor) -> Tensor:
        spectrum = torch.stft(sound.flatten(1), len(self.window), window=self.window, return_complex=True)
        return spectrum.abs().log1p().unsqueeze(1)


def spectrogram() -> Family:
    up = [m for c in (64, 32) for m in (nn.ConvTranspose1d(c, c // 2, 16, 8, 4), leaky())]
    down = [m for c in (1, 32, 32) for m in (nn.Conv2d(c, 32, 4, 2, 1), leaky())]
    G = nn.Sequential(nn.Conv1d(32, 64, 5, padding=2), leaky(), *up, nn.Conv1d(16, 1, 5, padding=2))
    D = nn.Sequential(Spectrogram(512), *down, nn.Conv2d(32, 1, 3))
    return Family(G, D, torch.randn(8, 1, 8192), torch.randn(8, 32, 128))


class OverTime(nn.Module):
    def __init__(self, recurrence: nn.RNNBase, outputs: int) -> None:
        super().__init__()
        self.recurrence = recurrence
        self.head = nn.Linear(recurrence.hidden_size, outputs)

    def forward(self, steps: Tensor) -> Tensor:
        return self.head(self.recurrence(steps)[0])


def recurrent() -> Family:
    """A GRU against an LSTM, over 16 steps."""
    G = OverTime(nn.GRU(12, 96, batch_first=True), 4)
    D = OverTime(nn.LSTM(4, 96, batch_first=True), 1)
    return Family(G, D, torch.randn(64, 16, 4), torch.randn(64, 16, 12))
