"""The small GAN on which the doctor tries everything."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curvgan import losses
from curvgan._game.game import Game

_DROPPED = 0.2


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


class Networks:
    """A DCGAN with smooth activations, so that no ReLU can flip between two precisions."""

    def __init__(self, device: torch.device, dtype: torch.dtype, *, drops: bool = False) -> None:
        def activation() -> list[nn.Module]:
            return [nn.SiLU(), nn.Dropout(_DROPPED)] if drops else [nn.SiLU()]

        up = [nn.ConvTranspose2d(16, 64, 4), nn.BatchNorm2d(64), nn.SiLU(), nn.ConvTranspose2d(64, 32, 4, 2, 1)]
        down = [nn.Conv2d(3, 32, 3, 1, 1), *activation(), nn.Conv2d(32, 64, 4, 2, 1), nn.BatchNorm2d(64), *activation()]
        self.G = nn.Sequential(*up, nn.SiLU(), nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh()).to(device, dtype)
        self.D = nn.Sequential(*down, nn.Flatten(), nn.Linear(64 * 64, 1)).to(device, dtype)
        self.game = Game({"G": self.G, "D": self.D}, self.loss, maximize="G", distributed=False)
        self.device = device
        self._dtype = dtype

    def renew(self, turn: int) -> None:
        """Draw new weights, a new batch and new vectors, which are the same on every device and in every dtype."""
        generator = torch.Generator().manual_seed(turn)

        def normal(*shape: int) -> Tensor:
            numbers = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            return numbers.to(self.device, self._dtype)

        with torch.no_grad():
            for layer in (*self.G, *self.D):
                for name, parameter in layer.named_parameters():
                    spread = (3 * parameter[0].numel()) ** -0.5 if parameter.dim() > 1 else 0.1
                    is_gain = name == "weight" and isinstance(layer, nn.BatchNorm2d)
                    parameter.copy_(is_gain + spread * normal(*parameter.shape))
        self.real = normal(32, 3, 16, 16)
        self.noise = normal(32, 16, 1, 1)
        self.vectors = normal(2, sum(parameter.numel() for parameter in self.D.parameters()))
        torch.default_generator.manual_seed(turn)
        if self.device.type != "cpu":
            state = torch.Generator(self.device).manual_seed(turn).get_state()
            torch.get_device_module(self.device).set_rng_state(state, self.device)

    def take_masks_from(self, other: "Networks") -> None:
        """Make each dropout here use the mask of the same call in ``other``, whose device draws other numbers."""
        masks: list[Tensor] = []
        for own, theirs in zip(self.D, other.D, strict=True):
            if isinstance(own, nn.Dropout):
                theirs.register_forward_hook(lambda _, given, result: masks.append(result != 0))
                own.register_forward_hook(lambda _, given, result: given[0] * masks.pop(0).cpu() / (1 - _DROPPED))

    def loss(self, real: Tensor, noise: Tensor) -> Tensor:
        return losses.minimax(self.D(real).to(real), self.D(self.G(noise)).to(real))

    def penalised(self, real: Tensor, fake: Tensor) -> Tensor:
        real = real.detach().requires_grad_()
        scores = self.D(real)
        (gradient,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        return F.softplus(-scores).mean() + F.softplus(self.D(fake)).mean() + gradient.square().sum() / len(real)

    def weights(self) -> Tensor:
        return flat(self.game.parameters()).detach()

    def statistics(self) -> list[Tensor]:
        """Return BatchNorm's running means, variances and counts."""
        norms = [layer for layer in (*self.G, *self.D) if isinstance(layer, nn.BatchNorm2d)]
        names = "running_mean", "running_var", "num_batches_tracked"
        return [flat(getattr(norm, name) for norm in norms) for name in names]
