"""What the host launches and waits for, against plain PyTorch on the same device."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from curvgan import losses, optim
from tests.helpers.launching import counts_when_warm, deep_game, normal
from tests.helpers.steps import assert_agree, traces

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")


def dcgan(width=4, **options):
    torch.manual_seed(0)
    G, D = curvgan.models.dcgan(width=width, **options)
    return G.cuda(), D.cuda(), normal(2, 3, 64, 64, dtype=torch.float32), normal(2, 100, 1, 1, dtype=torch.float32)


def r1_loss(D, real, fake):
    real = real.detach().requires_grad_()
    scores = D(real)
    (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
    return F.softplus(-scores).mean() + F.softplus(D(fake)).mean() + 5 * slope.square().sum() / len(real)


@pytest.mark.parametrize(("base", "width"), [(torch.optim.Adam, 32), (torch.optim.RMSprop, 4), (torch.optim.SGD, 4)])
def test_a_consensus_step_on_dcgan_takes_fifteen_launches_and_one_wait(base, width, gpu):
    G, D, real, z = dcgan(width)
    game = curvgan.Game({"G": G, "D": D}, lambda x, z: losses.minimax(D(x), D(G(z))), maximize="G")
    optimizer = optim.Consensus(game, base(game.parameters(), 1e-4))
    optimizer.compile(strict=True)
    counts = counts_when_warm(gpu, lambda: optimizer.step(real, z))
    assert counts.launches.total() <= 15
    assert counts.launches["replay"] == 4  # The loss with its gradients, the product, the update and its writes.
    assert counts.waits.total() == 1


def test_more_layers_take_no_more_launches(gpu):
    def counts_for(layers):
        game, batch = deep_game(layers), normal(2, 16, 8)
        optimizer = optim.Consensus(game, torch.optim.Adam(game.parameters()), gamma=0.1)
        optimizer.compile(strict=True)
        return counts_when_warm(gpu, lambda: optimizer.step(*batch))

    assert counts_for(1) == counts_for(3)


@pytest.mark.parametrize("width", [4, 32])
def test_a_compiled_critics_r1_step_takes_a_quarter_of_the_launches(width, gpu):
    def launches(compiled):
        _, D, real, _ = dcgan(width)
        optimizer = torch.optim.Adam(D.parameters(), 1e-4)
        D = curvgan.compile(D) if compiled == "module" else D
        loss = curvgan.compile(r1_loss) if compiled == "loss" else r1_loss

        def step():
            optimizer.zero_grad()
            loss(D, real, real.flip(0)).backward()
            optimizer.step()

        return counts_when_warm(gpu, step).launches.total()

    plain = launches(None)
    assert launches("module") <= plain / 4
    assert launches("loss") <= plain / 16


def test_a_fast_mixed_product_waits_once_and_takes_fewer_launches(gpu):
    G, D, real, z = dcgan()

    def loss():
        return losses.minimax(D(real), D(G(z)))

    def plainly():
        gradients = torch.autograd.grad(loss(), list(D.parameters()), create_graph=True)
        return torch.autograd.grad(gradients, list(G.parameters()), [own.detach() for own in gradients])

    fast = counts_when_warm(gpu, lambda: curvgan.mixed_hvp(loss, G, D, backend="fast"), warm_up=0)
    assert fast.waits.total() == 1
    assert fast.launches.total() < 0.6 * counts_when_warm(gpu, plainly, warm_up=0).launches.total()


@pytest.mark.parametrize(
    "read", [lambda y: y.cpu().item(), lambda y: y.to("cpu").numpy(), lambda y: torch.zeros(()).double().copy_(y)]
)
def test_logging_on_the_host_costs_what_reading_a_number_does(read, gpu):
    def run(read):
        _, D, real, _ = dcgan()

        @curvgan.compile
        def loss():
            value = r1_loss(D, real, real.flip(0))
            logged.append(float(read(value.detach())))
            return value

        return counts_when_warm(gpu, lambda: loss().backward()), curvgan.explain(loss).obstacles

    logged = []
    (counts, obstacles), (expected, _) = run(read), run(torch.Tensor.item)
    assert logged[:6] == logged[6:]
    assert counts.launches["replay"] == expected.launches["replay"] == 2
    assert counts.launches.total() <= expected.launches.total()
    assert "moves a tensor off its GPU" in obstacles[0].cause


def extension(x, bias, result):
    """Stands for a kernel that reads raw memory, and so cannot be traced."""
    assert x.data_ptr()
    return F.leaky_relu(x + bias, 0.2) if result is None else x * torch.where(result > 0, 1.0, 0.2).to(x)


class BiasAct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        ctx.save_for_backward(y := extension(x, bias.view(-1, 1, 1), None))
        return y

    @staticmethod
    def backward(ctx, gradient):
        for_x = BiasActGradient.apply(gradient, *ctx.saved_tensors)
        return for_x, for_x.sum((0, 2, 3))


class BiasActGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gradient, y):
        ctx.save_for_backward(y)
        return extension(gradient, None, y)

    @staticmethod
    def backward(ctx, vector):
        return BiasActGradient.apply(vector, *ctx.saved_tensors), None


class FusedLayer(nn.Conv2d):
    def forward(self, x):
        return BiasAct.apply(F.conv2d(x, 0.5 * self.weight, padding=1), self.bias)


def fused_critic(*between):
    return nn.Sequential(*(layer for _ in range(4) for layer in (FusedLayer(3, 3, 3), *between)))


NETWORKS = {
    "an extension in each layer": fused_critic,
    "dropout between extensions": lambda: fused_critic(nn.Dropout(0.2)),
    "BatchNorm between extensions": lambda: fused_critic(nn.BatchNorm2d(3)),
    "one layer": lambda: nn.Linear(4, 1),
    "two layers": lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)),
}


@pytest.mark.parametrize("loss", [r1_loss, lambda D, x, _: D(x).square().mean()], ids=["R1", "first order"])
@pytest.mark.parametrize("name", NETWORKS)
def test_compiled_code_never_launches_more_than_plain_code(name, loss, gpu):
    def run(wrap):
        torch.manual_seed(0)
        D, (real, fake) = wrap(NETWORKS[name]().to("cuda", torch.float64)), normal(2, 4, 3, 4, 4)
        counts = counts_when_warm(gpu, lambda: (D.zero_grad(), loss(D, real, fake).backward()))
        return counts, [parameter.grad for parameter in D.parameters()]

    (plain, expected), (ours, found) = run(lambda D: D), run(curvgan.compile)
    assert_agree(found, expected)
    assert ours.launches.total() <= plain.launches.total(), ours.launches - plain.launches
    assert ours.launches["replay"] or not ours.waits, ours.waits
    assert len({graph.pool for graph in gpu.living()}) <= 4


def test_a_graph_that_is_too_small_is_reported_and_compiled_on_request(gpu):
    layer, x = nn.Linear(4, 1).to("cuda", torch.float64), normal(2, 4)
    lenient, strict = (curvgan.compile(lambda: layer(x), strict=strict) for strict in (False, True))
    assert counts_when_warm(gpu, lenient).launches == {"addmm": 1}
    assert "so few kernels" in curvgan.explain(lenient).obstacles[0].cause
    assert counts_when_warm(gpu, strict).launches["replay"] == 1


@pytest.mark.parametrize("head_start", ["calling thread", "backward thread"])
def test_a_penalty_after_an_augmentation_takes_one_pullback_whichever_thread_is_ahead(head_start, gpu, caplog):
    _, D, real, _ = dcgan(critic_norm=False)
    curvgan.compile(D)

    def make_nodes(*_):
        with torch.enable_grad():
            [torch.ones((), requires_grad=True) * 2 for _ in range(5000)]

    def step():
        x = real.detach().requires_grad_()
        if head_start == "backward thread":
            x.register_hook(make_nodes)
        else:
            make_nodes()
        scores = D((x.flip(3) * 1.5).tanh())
        (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
        (F.softplus(-scores).mean() + slope.square().sum()).backward(inputs=list(D.parameters()))

    for _ in range(3):
        step()
    traces(caplog)
    replayed = []
    gpu.after_replay = lambda graph: replayed.extend(name for name, _ in graph.operators if "convolution" in name)
    for _ in range(12):
        replayed.clear()
        with gpu.counting() as counts:
            step()
        assert (counts.launches["replay"], len(replayed), traces(caplog)) == (3, 20, 0)


def test_a_compiled_unrolled_step_launches_as_little_as_any_other(gpu):
    G, D, real, z = dcgan()
    game = curvgan.Game({"G": G, "D": D}, lambda x, z: losses.non_saturating(D(x), D(G(z))))
    optimizer = optim.Unrolled(game, torch.optim.Adam(game.parameters(), 1e-4), steps=3, inner_lr=1e-3)
    optimizer.compile(strict=True)
    counts = counts_when_warm(gpu, lambda: optimizer.step(real, z))
    assert counts.launches.total() <= 20
    assert counts.launches["replay"] == 4
    assert counts.waits.total() == 2
