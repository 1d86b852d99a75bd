"""Games that stock PyTorch gets wrong, refuses, or makes hard. The tests and the docs' support matrix draw on them.

A builder runs with float64 as the default dtype, and returns ``G, D, loss``. The loss is a scalar or a dict.
"""

import random
import warnings
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.jit._trace import trace as jit_trace  # torch 2.16 has dropped its public name
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import curvgan
from curvgan import losses
from curvgan._runs.recipes.objectives import translation_losses
from curvgan._torch.private.custom_functions import is_apply_native
from tests.helpers import oracles

REPLAYING = {"func", "finite-difference"}
REVERSING = {"autograd", "fast", "compiled"}
ALL = REPLAYING | REVERSING


class Case(NamedTuple):
    build: Callable
    refused_by: set


def applying(function):
    """Its ``apply``, bound now where that makes no difference. ``test_bound_functions.py`` is about the rest."""
    return (lambda *args: function.apply(*args)) if is_apply_native() else function.apply


CASES: dict[str, Case] = {}


# The games that every test run compiles.
SAMPLE = [
    "BatchNorm",
    "dropout",
    "checkpointing",
    "custom Function",
    "writes into views",
    "boolean masks",
    "R1 penalty",
    "RReLU",
    "InstanceNorm on one sample",
    "LayerNorm",
    "std of a dead channel",
]
# The games of which the compiler runs some part eagerly.
PARTLY_EAGER = {
    "spectral norm, hand-written with .data",
    "RReLU",
    "matrix inverse and logdet",
    "data-dependent branch",
    "GRU on packed sequences",
    "CTC loss",
    "boolean masks",
    "penalty by torch.func.grad",
    "penalty by vmap of grad",
    "penalty by a vectorised Jacobian",
    "sparse embedding gradients",
}


def case(name, refused_by=()):
    def register(build):
        CASES[name] = Case(build, set(refused_by))
        return build

    return register


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def seed(value):
    torch.manual_seed(value), np.random.seed(value), random.seed(value)


def build(name, backend="auto", dtype=torch.float64, device="cpu"):
    """A fresh game, with the random state ready for its first call."""
    seed(3)
    with default_dtype(dtype), torch.device(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the older normalisation APIs are deprecated, and still in wide use
        G, D, loss = CASES[name].build()

    def both():
        value = loss()
        return value if isinstance(value, dict) else {"G": -value, "D": value}

    return curvgan.Game({"G": G, "D": D}, both, backend=backend)


class Pinned(TorchFunctionMode):
    """Holds what autograd takes as constant (power iterations, detached values, padding rows) at its first values."""

    def __init__(self, values):
        super().__init__()
        self.values, self.replayed = values, iter(values) if values else None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.sqrt:  # or the stock gradient is NaN at a dead unit
            args = (args[0] + 1e-200,)
        if func is F.batch_norm and not kwargs["training"]:  # or it reads statistics that changed later
            args = (args[0], self.held(args[1]).clone(), self.held(args[2]).clone())
        if func is torch._weight_norm:  # or CUDA's kernel takes the root in float32
            v, g, dim = args
            return v * g / torch.norm_except_dim(v, 2, dim)
        result = func(*args, **(kwargs or {}))
        if func is F.embedding and kwargs["padding_idx"] is not None:
            return result * (args[0] != kwargs["padding_idx"]).unsqueeze(-1)
        if func is F.normalize and result.grad_fn is None:
            return result.copy_(self.held(result))
        return self.held(result) if func is torch.Tensor.detach else result

    def held(self, value):
        if self.replayed is not None:
            return next(self.replayed)
        self.values.append(value.clone())
        return value


def reference(name, row, column, vector, device="cpu", step=1e-6):
    """Central differences of the stock gradient, each on freshly built models."""
    constants, gradients = [], []
    for distance in (0, step, -step):
        game = build(name, device=device)
        oracles.shift(game.parameters(column), distance * vector)
        with torch.backends.cudnn.flags(enabled=False):  # Its recurrent layers have no second derivative.
            with sdpa_kernel(SDPBackend.MATH), torch.compiler.set_stance("force_eager"), Pinned(constants):
                loss = game.loss()[row]
            gradients.append(oracles.grad(loss, game.parameters(row)))
    return (gradients[1] - gradients[2]) / (2 * step)


class Apply(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def images(*middle, first=lambda layer: layer):
    """``middle`` maps 4x4x4 features to anything."""
    G = nn.Sequential(nn.ConvTranspose2d(3, 3, 2), nn.Tanh(), nn.ConvTranspose2d(3, 2, 4, 2, 1))
    body = nn.Sequential(first(nn.Conv2d(2, 4, 3, padding=1)), *middle, nn.Flatten(), nn.Tanh())
    real, z = torch.randn(4, 2, 4, 4), torch.randn(4, 3, 1, 1)
    return G, nn.Sequential(body, nn.Linear(body(real).shape[1], 1)), real, z


def with_layer(name, make, refused_by=(), penalty=False):
    @case(name, refused_by)
    def _():
        layer = make()
        G, D, real, z = images(layer if isinstance(layer, nn.Module) else Apply(layer))

        def loss():
            fake = G(z)
            value = losses.minimax(D(real), D(fake))
            return value + losses.wgan_gp_penalty(D, real, fake) if penalty else value

        return G, D, loss


def with_criterion(name, criterion, refused_by=()):
    @case(name, refused_by)
    def _():
        G, D, real, z = images()
        return G, D, lambda: criterion(D(real), D(G(z)))


def tokens(x):
    return x.flatten(2).mT[:, :5]


def recurrent(layer):
    return Apply(lambda x, rnn: rnn(tokens(x))[0], layer)


def packed(x, rnn):
    sequence = nn.utils.rnn.pack_padded_sequence(tokens(x), [5, 4, 2, 1], batch_first=True)
    return nn.utils.rnn.pad_packed_sequence(rnn(sequence)[0], batch_first=True)[0]


def warped(mode, padding):
    def sample(x):
        theta = torch.eye(2, 3, device=x.device) + x[:, :2, 0, :3].sin()
        return F.grid_sample(x, F.affine_grid(theta, x.shape, False), mode, padding, False)

    return lambda: sample


def unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


def written_into(x):
    y = x.clone()
    y[:, 0] *= x[:, 1].tanh()
    y.view(4, -1)[:, ::3] += 1
    return y


def quantised(x):
    return x + (x.round() - x).detach()


def modulated(x, conv):
    """StyleGAN2's convolution: each sample scales the weight, and the batch becomes the groups."""
    weight = conv.weight * (1 + x.mean((2, 3)))[:, None, :, None, None]
    weight = weight * (weight.square().sum((2, 3, 4), keepdim=True) + 1e-8).rsqrt()
    return F.conv2d(x.reshape(1, 16, 4, 4), weight.flatten(0, 1), padding=1, groups=4).view(x.shape)


class HandWrittenSpectralNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.u = nn.Parameter(torch.randn(4), requires_grad=False)

    def forward(self, x):
        v = F.normalize(self.weight.data.T @ self.u.data, dim=0)
        self.u.data = F.normalize(self.weight.data @ v, dim=0)
        return x @ (self.weight / (self.u.clone() @ self.weight @ v))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class OnceCube(Cube):
    backward = staticmethod(once_differentiable(Cube.backward))


class NumpyCube(Cube):
    @staticmethod
    def backward(ctx, grad):
        slope = 3 * ctx.saved_tensors[0].detach().cpu().numpy() ** 2 * grad.detach().cpu().numpy()
        return torch.from_numpy(slope).to(grad.device)


def attention():
    return Apply(lambda x: F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True))


def transformer():
    return Apply(lambda x, layer: layer(tokens(x)), nn.TransformerEncoderLayer(4, 2, 8, 0.1, "gelu", batch_first=True))


def deviation(x):
    return x + x.std(0).mean()


def dead(x):
    return x * (torch.arange(4, device=x.device) > 0).view(4, 1, 1)


NORMS = {
    "BatchNorm": lambda: nn.BatchNorm2d(4),
    "InstanceNorm": lambda: nn.InstanceNorm2d(4, affine=True),
    "LayerNorm": lambda: nn.LayerNorm([4, 4]),
    "GroupNorm": lambda: nn.GroupNorm(2, 4),
    "RMSNorm": lambda: nn.RMSNorm(4),
}
for name, make in NORMS.items():
    with_layer(name, make)
    with_layer(f"{name} under a gradient penalty", make, {"autograd"} if name[0] in "BIL" else (), penalty=True)

for name, make in {
    "BatchNorm in eval mode": lambda: nn.BatchNorm2d(4).eval(),
    "BatchNorm in eval and then train mode": lambda: Apply(lambda x, n: n.eval()(x) * n.train()(x), nn.BatchNorm2d(4)),
    "InstanceNorm on one sample": lambda: Apply(lambda x, m: x + m(x[:1]), nn.Sequential(nn.Conv2d(4, 4, 1), nn.InstanceNorm2d(4), nn.Conv2d(4, 4, 1))),
    "SyncBatchNorm in one process": lambda: nn.SyncBatchNorm(4),
    "LocalResponseNorm": lambda: nn.LocalResponseNorm(2, alpha=1.0),
    "spectral norm, parametrized": lambda: parametrizations.spectral_norm(nn.Conv2d(4, 4, 1)),
    "spectral norm, hook": lambda: nn.utils.spectral_norm(nn.Conv2d(4, 4, 1)),
    "spectral norm, hand-written with .data": HandWrittenSpectralNorm,
    "weight norm, parametrized": lambda: parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
    "weight norm, hook": lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
    "orthogonal weights": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
    "modulated convolution": lambda: Apply(modulated, nn.Conv2d(4, 4, 3, bias=False)),
    "ReLU in place": lambda: nn.ReLU(inplace=True),
    "PReLU": lambda: nn.PReLU(4),
    "RReLU": nn.RReLU,
    "Hardsigmoid and Hardswish": lambda: nn.Sequential(nn.Hardswish(), nn.Hardsigmoid(inplace=True)),
    "ELU, Mish, SiLU and GLU": lambda: nn.Sequential(nn.ELU(), nn.Mish(), nn.SiLU(), nn.GLU()),
    "max pooling and unpooling": lambda: unpooled,
    "adaptive and fractional pooling": lambda: nn.Sequential(nn.FractionalMaxPool2d(2, 3), nn.AdaptiveAvgPool2d(2)),
    "antialiased resizing": lambda: lambda x: F.interpolate(x, 3, mode="bicubic", antialias=True),
    "pixel shuffle and reflection padding": lambda: nn.Sequential(nn.PixelShuffle(2), nn.ReflectionPad2d(1)),
    "dropout": lambda: nn.Sequential(nn.Dropout(0.3), nn.Dropout2d(0.2), nn.AlphaDropout(0.1)),
    "instance noise": lambda: lambda x: x + 0.3 * torch.randn_like(x),
    "augmentation from Python's and NumPy's generators": lambda: lambda x: x.roll(random.randrange(4), 3) * np.random.rand(),
    "Gumbel softmax": lambda: lambda x: F.gumbel_softmax(x, dim=1),
    "reparameterised sampling": lambda: lambda x: torch.distributions.Normal(x, x.exp(), validate_args=False).rsample(),
    "grid_sample, bilinear": warped("bilinear", "zeros"),
    "grid_sample, bicubic": warped("bicubic", "reflection"),
    "fused attention": attention,
    "multi-head attention": lambda: Apply(lambda x, a: a(*[tokens(x)] * 3, need_weights=False)[0], nn.MultiheadAttention(4, 2)),
    "transformer layer": transformer,
    "LSTM": lambda: recurrent(nn.LSTM(4, 3, 2, bidirectional=True)),
    "RNN": lambda: recurrent(nn.RNN(4, 3)),
    "embedding with padding": lambda: Apply(lambda x, e: x * e(torch.arange(4, device=x.device) % 3), nn.Embedding(3, 4, 0)),
    "embedding bag": lambda: Apply(lambda x, e: x * e(torch.arange(8, device=x.device).view(4, 2) % 5), nn.EmbeddingBag(5, 4)),
    "minibatch deviation": lambda: deviation,
    "std of a dead channel": lambda: lambda x: deviation(dead(x)),
    "norm of a dead channel": lambda: lambda x: dead(x).norm(dim=3) + F.normalize(dead(x), dim=3).sum(3),
    "sqrt of a dead channel": lambda: lambda x: dead(x).square().sum(3).sqrt(),
    "cdist and pdist": lambda: lambda x: torch.cdist(x.flatten(1), x.flatten(1)) / F.pdist(x.flatten(1), 3).mean(),
    "product and cumulative product": lambda: lambda x: x.cumprod(2).sum(2) + x.relu().prod(1),
    "sorting and top-k": lambda: lambda x: x.sort(2).values.topk(2).values,
    "Fourier transform": lambda: lambda x: torch.fft.hfft(torch.fft.rfft2(x).conj() ** 2) / 50,
    "matrix inverse and logdet": lambda: lambda x: (m := x @ x.mT + torch.eye(4, device=x.device)).inverse().sum(3) * m.logdet()[..., None],
    "writes into views": lambda: written_into,
    "straight-through estimator": lambda: quantised,
    "data-dependent branch": lambda: lambda x: x.sin() if x.sum().item() > 0 else x.cos(),
    "checkpointing": lambda: Apply(lambda x, m: checkpoint(m, x, use_reentrant=False), nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Dropout(0.2))),
    "torch.compile": lambda: torch.compile(nn.Sequential(nn.Conv2d(4, 4, 1), nn.Tanh()), backend="aot_eager"),
    "TorchScript": lambda: jit_trace(nn.Sequential(nn.Conv2d(4, 4, 1), nn.Tanh()), torch.ones(4, 4, 4, 4)),
    "DataParallel": lambda: nn.DataParallel(nn.Conv2d(4, 4, 1)),
    "channels-last weights": lambda: nn.Conv2d(4, 4, 2).to(memory_format=torch.channels_last),
    "custom Function": lambda: applying(Cube),
}.items():  # fmt: skip
    with_layer(name, make)

with_layer("GRU on packed sequences", lambda: Apply(packed, nn.GRU(4, 3)), {"func"})
with_layer("attention under a gradient penalty", attention, penalty=True)
with_layer("transformer under a gradient penalty", transformer, {"autograd"}, penalty=True)
with_layer("LSTM under a gradient penalty", lambda: recurrent(nn.LSTM(4, 3)), penalty=True)
with_layer("spectral norm under a gradient penalty", lambda: nn.utils.spectral_norm(nn.Linear(4, 4)), penalty=True)
with_layer("LeakyReLU under a gradient penalty", lambda: nn.LeakyReLU(0.2, inplace=True), penalty=True)
with_layer("once_differentiable Function", lambda: OnceCube.apply, REVERSING)
with_layer("Function with a NumPy backward", lambda: NumpyCube.apply, ALL)
with_layer("reentrant checkpointing", lambda: Apply(lambda x, m: checkpoint(m, x, use_reentrant=True), nn.Tanh()), ALL)


def scores(real, fake):
    return torch.cat([real, fake, real * fake], 1)


def labels(like, *values):
    return torch.tensor(values, device=like.device)


for name, criterion in {
    "non-saturating loss": losses.non_saturating,
    "Wasserstein loss": losses.wasserstein,
    "hinge loss": losses.hinge,
    "least-squares loss": losses.least_squares,
    "mse_loss, Huber and L1": lambda r, f: F.mse_loss(f, r) + F.huber_loss(f, r, delta=0.1) + F.l1_loss(f, r),
    "sigmoid and BCELoss": lambda r, f: F.binary_cross_entropy(torch.cat([r.sigmoid(), f.sigmoid()]).view(-1), f.new_ones(8)),
    "log of a sigmoid": lambda r, f: -r.sigmoid().log().mean() - torch.log(1 - f.sigmoid()).mean(),
    "multi-margin loss": lambda r, f: F.multi_margin_loss(scores(r, f), labels(r, 0, 1, 2, 1), p=2),
    "multilabel margin loss": lambda r, f: F.multilabel_margin_loss(scores(r, f), labels(r, *[[1, -1, 0]] * 4)),
    "CTC loss": lambda r, f: F.ctc_loss(scores(r, f).log_softmax(1)[:, None], labels(r, [1, 2]), (4,), (2,)),
    "boolean masks": lambda r, f: f[f > f.mean()].square().sum() + r.mean(),
}.items():  # fmt: skip
    with_criterion(name, criterion)


@case("R1 penalty")
def _():
    G, D, real, z = images(nn.Softplus())
    return G, D, lambda: losses.minimax(D(real), D(G(z))) + losses.r1_penalty(D, real)


@case("path-length penalty on the generator")
def _():
    G, D, _, z = images()

    def loss():
        latent = z.clone().requires_grad_()
        fake = G(latent)
        (slope,) = torch.autograd.grad((fake * torch.randn_like(fake)).sum(), latent, create_graph=True)
        return {"G": slope.norm() - D(fake).mean(), "D": D(fake).mean()}

    return G, D, loss


def with_slopes(name, slopes, refused_by=()):
    @case(name, refused_by)
    def _():
        G, D, _, z = images(nn.LayerNorm(4), attention(), nn.LeakyReLU(0.2))
        return G, D, lambda: slopes(lambda x: D(x).sum(), G(z)).square().sum()


with_slopes("penalty by torch.func.grad", lambda f, x: torch.func.grad(f)(x), REPLAYING)
with_slopes("penalty by vmap of grad", lambda f, x: torch.vmap(torch.func.grad(f))(x[:, None]), REPLAYING)
with_slopes(
    "penalty by a vectorised Jacobian",
    lambda f, x: torch.autograd.functional.jacobian(f, x, True, vectorize=True),
    {"autograd", *REPLAYING},
)


@case("bare parameters held by the closure")
def _():
    a, b, x = torch.randn(3, 3, requires_grad=True), torch.randn(3, requires_grad=True), torch.randn(4, 3)
    return [a], [b], lambda: ((x @ a).tanh() @ b).sin().sum()


@case("tied, frozen and unused parameters")
def _():
    G, D, real, z = images(nn.Conv2d(4, 4, 1), nn.Tanh(), nn.Conv2d(4, 4, 1))
    D[0][3].weight, G.unused = D[0][1].weight, nn.Parameter(torch.ones(2))
    G[0].bias.requires_grad_(False)
    return G, D, lambda: losses.minimax(D(real), D(G(z)))


@case("frozen feature network outside the game")
def _():
    G, D, _, z = images()
    features = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU()).requires_grad_(False)
    return G, D, lambda: D(features(G(z))).square().mean()


@case("sparse embedding gradients")
def _():
    G, D, _, z = images()
    table, classes = nn.Embedding(3, 1, sparse=True), torch.tensor([0, 2, 2, 1])
    return G, [D, table], lambda: (D(G(z)) * table(classes)).sin().mean()


@case("CycleGAN")
def _():
    G, D = curvgan.models.cyclegan(channels=1, width=1, blocks=1)
    a, b = torch.randn(2, 1, 1, 16, 16)
    return G, D, lambda: translation_losses(G, D, a, b)
