"""Look-ups, scatters, maxima, patches and the operators without a rule in generated code, against PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import curvgan
from curvgan._compiler.codegen.cpp.program import Program
from tests.helpers import compiling, oracles
from tests.helpers.generating import assert_as_eager, generate, left_to_pytorch, run, work_in

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
SIZES = [((5, 7, 3), 1), pytest.param((41, 50, 19), 2, marks=pytest.mark.slow)]


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def computed_by_pytorch(program):
    parts = program.phases[0].parts
    return [part.work.title for part in parts if hasattr(part, "operator") and "check of" not in part.work.title]


@pytest.mark.parametrize(("shape", "threads"), SIZES, indirect=["threads"])
def test_look_ups_and_their_adjoints(shape, threads):
    def moved(x, rows, back, table, each):
        y, found = x.permute(2, 0, 1), []
        for axis in range(3):
            picked = y.index_select(axis, rows)
            spread = each.permute(2, 0, 1)
            found += picked, y.index_add(axis, rows, picked.square()), y.gather(axis, spread)
            found += y.scatter_add(axis, spread, 2 * y), y.scatter(axis, spread.narrow(axis, 0, 1), y.sum(axis, True))
        wide = rows[:, None, None].expand(-1, *x.shape[1:])
        found += x[back], x[:, table], x.gather(0, wide), x.scatter_add(0, wide, x[rows]), each[rows]
        found += x.index_put((back,), x[0], accumulate=True), aten.index_put(x, [None, table], x[:, table], True)
        embedded = F.embedding(table, x[0])
        return [*found, embedded, aten.embedding_dense_backward(embedded, table, shape[1], -1, False)]

    rows = torch.randint(3, (45,))
    positions = rows, rows - 2, torch.randint(3, (2, 4), dtype=torch.int32), torch.randint(3, shape)
    assert not computed_by_pytorch(assert_as_eager(moved, torch.randn(shape).double(), *positions))


@pytest.mark.parametrize(
    ("function", "bad"),
    [(lambda x, at: [x[at]], 4), (lambda x, at: [x[at]], -5), (lambda x, at: [x.index_add(0, at, x[:1])], -1)],
)
def test_a_position_out_of_range_raises(function, bad):
    program = generate(function, x := torch.ones(4, 2), torch.tensor([0]))
    with pytest.raises((IndexError, RuntimeError)):
        function(x, torch.tensor([bad]))
    with pytest.raises((IndexError, RuntimeError)):
        run(program, x, torch.tensor([bad]))


@pytest.mark.parametrize(("shape", "threads"), SIZES, indirect=["threads"])
def test_maxima_with_ties_infinities_and_nan(shape, threads):
    def extremes(x):
        y = x.transpose(1, 2)
        pairs = [own for axis in range(3) for own in (*y.max(axis), *y.min(axis - 3, keepdim=True))]
        return [*pairs, x.amax(1), x.amin([2], keepdim=True), x.argmax(0), x.argmin(-1)]

    x = torch.randint(4, shape).float()
    x[1, 2:4, 1], x[2], x[3, 3, 2] = torch.nan, -torch.inf, torch.inf
    assert not left_to_pytorch(assert_as_eager(extremes, x, tolerance=0))


@pytest.mark.parametrize(("shape", "threads"), [((2, 3, 7, 9), 1), ((1, 16, 20, 24), 2)], indirect=["threads"])
def test_patches_are_cut_and_added_up(shape, threads):
    def patched(x):
        found = []
        for geometry in (3, 1, 1, 1), ((2, 3), (2, 1), (0, 2), (3, 2)):
            patches = F.unfold(x, *geometry)
            found += patches, F.fold(patches.square(), shape[2:], *geometry)
        return [*found, *(aten.unfold_backward(x.unfold(axis, 3, 2) + 1, shape, axis, 3, 2) for axis in (1, 3))]

    assert not left_to_pytorch(assert_as_eager(patched, torch.randn(shape).double()))


def test_thin_products_in_a_batch_are_loops():
    a, b = torch.randn(2, 6, 9, 9).double()
    program = assert_as_eager(lambda a, b: [a[:, :1] @ b, a @ b[..., :1], a[..., :1] @ b[:, :1]], a, b)
    assert {work.kind for work in work_in(program)} == {"loop"}


def test_other_types_and_raw_strides_cost_only_themselves():
    def mixed(x):
        y = x.sin()
        spectrum = torch.fft.rfft(y * 2)
        pairs = torch.view_as_real(spectrum)
        again = torch.view_as_complex(y.flatten()[1:17].view(8, 2).clone() + 1), torch.view_as_complex(pairs * 2)
        turned = spectrum.T.contiguous(), (spectrum.conj() * spectrum).real, spectrum.conj().imag * 2, spectrum[1:, ::2]
        raw = y[1].as_strided((3, 4), (2, 1), 9) * 2, y.as_strided_scatter(x[0, :3], (3,), (5,), 2), y.view(torch.int32)
        return [pairs.square().sum(-1), *again, *turned, *raw, (y.half() * 3).float().exp(), spectrum.abs().log()]

    x = torch.randn(3, 8)
    program = generate(mixed, x)
    found, expected = run(program, x), mixed(x)
    found[-3], expected[-3] = found[-3].view(torch.float32), expected[-3].view(torch.float32)
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=1e-4)
    assert left_to_pytorch(program).isdisjoint({"sin", "exp", "log", "sum.dim_IntList", "as_strided"})


class Spectrogram(nn.Module):
    def forward(self, x):
        return torch.stft(x, 8, 2, window=torch.hann_window(8).to(x), return_complex=True).abs().flatten(1)[:, :12]


class SpectrogramOfAView(nn.Module):
    """Without padding, ``stft`` cuts its frames by raw strides out of memory that it shares with other entries."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Conv1d(2, 3, 1)

    def forward(self, x):
        sound = self.layer(x.view(-1, 2, 6))[:, 1, 1:]
        spectrum = torch.stft(sound, 4, 1, window=torch.hann_window(4).to(x), center=False, return_complex=True)
        return torch.view_as_real(spectrum).flatten(1)


class Neighbours(nn.Module):
    def __init__(self):
        super().__init__()
        self.edges = nn.Buffer(torch.randint(12, (2, 30)))

    def forward(self, x):
        return x.index_add(1, self.edges[1], x[:, self.edges[0]].sin()) * x.max(1, keepdim=True).values


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell = kind(4, 4, batch_first=True)

    def forward(self, x):
        return self.cell(x.view(-1, 3, 4))[0].flatten(1)


@pytest.mark.parametrize(
    "make",
    [
        Spectrogram,
        SpectrogramOfAView,
        Neighbours,
        *(pytest.param(lambda kind=kind: Recurrent(kind), marks=pytest.mark.slow) for kind in (nn.GRU, nn.LSTM)),
    ],
)
def test_a_penalty_through_a_spectrogram_a_graph_or_a_recurrence_stays_with_our_generator(make):
    D = nn.Sequential(nn.Linear(12, 12), make(), nn.Tanh(), nn.Linear(12, 1)).double()

    def penalty(x):
        return torch.autograd.grad(D(x.requires_grad_()).sum(), x, create_graph=True)[0].square().sum()

    compiled = curvgan.compile(penalty, strict=True)
    with compiling.built_plans() as plans:
        for x in torch.randn(3, 2, 12).double():
            torch.testing.assert_close(*(oracles.grad(own(x.clone()), [D[0].weight]) for own in (compiled, penalty)))
    assert [type(plan.code) for plan in plans] == [Program]
