"""Blocks between layers, the map of their coupling, diagonals, and spectra of functions, against dense matrices."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import curvgan
from curvgan import analysis
from curvgan._backends.compiled.backend import shared_compiler
from curvgan._cli.main import main
from tests.helpers import games, oracles
from tests.helpers.oracles import error


def entries_of(game, parameters):
    sizes = [parameter.numel() for parameter in game.parameters()]
    places = dict(zip(game.parameters(), torch.arange(sum(sizes)).split(sizes), strict=True))
    return torch.cat([places[parameter] for parameter in parameters if parameter.requires_grad])


@pytest.mark.parametrize("backend", curvgan.BACKENDS)
@pytest.mark.parametrize("build", [games.zero_sum, games.general_sum])
def test_blocks_between_layers_are_parts_of_the_dense_jacobian(build, backend):
    game, batch = build(backend)
    G, D = games.modules(game)
    J, xi = oracles.dense_jacobian(game, *batch), oracles.field(game, *batch)
    parts = [
        ("G.0", G[0].parameters()),
        ("D.3", D[3].parameters()),
        ("D", D.parameters()),
        (["G.3.bias", "G.1"], [G[3].bias, *G[1].parameters()]),
    ]
    named = [(name, entries_of(game, parameters)) for name, parameters in parts]
    limit = 1e-6 if backend == "finite-difference" else 1e-11
    with game.linearize(*batch) as point:
        for row, rows in named:
            assert error(point.grad(row), xi[rows]) < 1e-12
            for column, columns in named:
                block, expected = point.block(row, column), J[rows][:, columns]
                v, u = torch.randn(len(columns)).double(), torch.randn(len(rows)).double()
                assert error(block @ v, expected @ v) < limit
                assert error(block.T @ u, expected.T @ u) < limit
                assert block.is_symmetric == (row == column)
        assert list(point.block("D.3", "D.3").parameters) == ["D.3.weight", "D.3.bias"]
        assert (
            error(
                point.grad("G", wrt="D.3"),
                oracles.grad(oracles.player_losses(game, *batch)["G"], list(D[3].parameters())),
            )
            < 1e-12
        )


def test_all_pairs_of_layers_share_their_players_compiled_code():
    shared_compiler.cache_clear()
    game, batch = games.zero_sum("compiled")
    with game.linearize(*batch) as point:
        analysis.coupling(point, probes=1)
        execution = point._mean_loss.derivatives._execution
        (key,) = execution.compiled.requests
        assert execution.is_planned_for(key)


def test_an_eager_block_between_layers_skips_the_other_layers_work():
    game, batch = games.zero_sum()
    with game.linearize(*batch) as point:
        whole, part = point.block("D", "D"), point.block("D.3", "D.3")
        products = [lambda own=own: own @ torch.ones(own.shape[1]).double() for own in (whole, whole, part)]
        _, of_whole, of_part = map(oracles.convolution_flops, products)
    assert 0 < of_part < of_whole / 3


def test_every_layer_of_a_profile_that_holds_weights_names_a_block():
    game, batch = games.three_players()
    rows = curvgan.profile(game, *batch, repeats=1).to_dict()["layers"]
    with game.linearize(*batch) as point:
        shapes = {row["name"]: point.block(row["name"], "C.1").shape for row in rows if row["type"] == "Linear"}
    assert shapes == {"A.0": (9, 2), "A.1": (8, 2), "B": (4, 2)}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("D.33", "such as 'D.3'"),
        ("D.2", "no trainable parameter"),
        (["G.0", "D.0"], "spans the players"),
        (3, "of type int"),
        ([], "of type list"),
    ],
)
def test_a_name_that_gives_no_block_is_refused(name, message):
    game, batch = games.zero_sum()
    with game.linearize(*batch) as point, pytest.raises(curvgan.CurvganError, match=message):
        point.block("G", name)


def test_microbatches_and_unconnected_layers():
    G, D = (nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)]).double() for _ in "GD")
    game = curvgan.Game({"G": G, "D": D}, lambda x: sum(D[i](G[i](x)).sin().mean() for i in (0, 1)), maximize="G")
    x = torch.randn(7, 2).double()
    with game.linearize(curvgan.Microbatches(x.split(4))) as point:
        assert error(point.block("G.1", "D.1").to_dense(), oracles.dense_jacobian(game, x)[6:12, 18:]) < 1e-12
        coupling = analysis.coupling(point, probes=2)
    assert (coupling.norms > 0).tolist() == [[True, False], [False, True]]
    assert "grey: zero" in coupling.figure().axes[1].get_ylabel()


@pytest.mark.parametrize(("row", "column"), [("G", "D"), ("D", "G"), ("D", "D")])
def test_the_coupling_estimates_each_pairs_norm_with_one_product_a_probe_and_column(row, column):
    game, batch = games.general_sum()
    J = oracles.dense_jacobian(game, *batch)
    state = torch.get_rng_state()
    with game.linearize(*batch) as point:
        found = analysis.coupling(point, row, column, probes=200)
        assert point.products == 200 * 3
    assert torch.equal(state, torch.get_rng_state())
    assert (found.rows, found.columns) == tuple([f"{player}.{n}" for n in (0, 1, 3)] for player in (row, column))
    rows, columns = (
        [entries_of(game, game.members[name[0]].get_submodule(name[2:]).parameters()) for name in names]
        for names in (found.rows, found.columns)
    )
    exact = np.array([[J[r][:, c].norm() for c in columns] for r in rows])
    assert (abs(found.norms - exact) <= 4 * found.errors + 1e-12).all()
    assert (found.errors < 0.06 * exact).all()
    assert np.array_equal(found.figure().axes[0].images[0].get_array(), found.norms)
    assert len(found.to_csv().splitlines()) == 10


def test_a_layer_of_the_map_leaves_its_children_out_and_keeps_its_name_as_text():
    attention = nn.MultiheadAttention(2, 1)
    D = nn.ModuleDict({"$a$": attention, "b": nn.utils.parametrizations.spectral_norm(nn.Linear(2, 1))})
    shift = nn.Parameter(torch.randn(3, 2))
    game = curvgan.Game(
        {"G": shift, "D": D}, lambda: D["b"](attention(shift, shift, shift)[0]).exp().sum(), maximize="G"
    )
    with game.linearize() as point:
        found = analysis.coupling(point, probes=1)
    assert (found.rows, found.columns) == (["G"], ["D.$a$", "D.$a$.out_proj", "D.b"])
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["errors"] is None
    assert not any(label.get_parse_math() for label in found.figure().axes[0].get_xticklabels())


def test_the_spectrum_command_offers_the_coupling(tmp_path, capsys):
    words = ["spectrum", "--model", "mlp", "--coupling", "--plot", str(tmp_path / "map.png")]
    assert main([*words, "--block", "D", "G.main", "--json", str(tmp_path / "map.json")]) == 0
    stored = json.loads((tmp_path / "map.json").read_text())
    assert (stored["rows"][0], stored["columns"][0], stored["probes"]) == ("D.main.0", "G.main.0", 8)
    assert "Coupling between layers" in capsys.readouterr().out
    assert (tmp_path / "map.png").stat().st_size
    assert main([*words, "--block", "D", "E"]) == main(["spectrum", "--model", "mlp", "--block", "G", "D"]) == 2


def test_the_diagonal_and_its_error_match_their_closed_forms():
    matrix = torch.randn(30, 30).double() + 1e8 * torch.eye(30)
    value, spread = analysis.diagonal(matrix, probes=2000)
    exact = (matrix - matrix.diag().diag()).norm(dim=1) / 2000**0.5
    assert ((value - matrix.diag()).abs() < 4.5 * exact).all()
    assert (spread / exact - 1).abs().max() < 0.1
    assert analysis.diagonal(matrix, probes=1).error.isinf().all()
    with pytest.raises(curvgan.CurvganError, match="not finite"):
        analysis.diagonal(matrix * torch.inf)


def test_the_diagonal_of_a_jacobian_sums_to_the_trace():
    game, batch = games.general_sum()
    with game.linearize(*batch) as point:
        found, trace = analysis.diagonal(point.jacobian(), 300), analysis.trace(point.jacobian(), 300)
    assert ((found.value - oracles.dense_jacobian(game, *batch).diag()).abs() <= 5 * found.error + 1e-12).all()
    assert found.value.sum().item() == pytest.approx(trace.value)


@pytest.mark.parametrize("size", [20, 400])
def test_spectra_of_a_function_that_reuses_its_memory(size):
    entries = torch.linspace(1, 2, size).double() ** 8
    buffer = torch.empty_like(entries)

    def product(vector):
        return buffer.copy_(vector.mul_(entries))

    for symmetric in (False, True):
        found = analysis.eigenvalues(product, k=3, symmetric=symmetric, like=entries)
        assert found.real.tolist() == pytest.approx(entries.flip(0)[:3].tolist())
    assert analysis.trace(product, 2, like=entries).value == pytest.approx(entries.sum().item())
    assert error(analysis.diagonal(product, 2, like=entries).value, entries) < 1e-14
    density = analysis.density(product, 1, 20, like=entries)
    assert density.nodes @ density.weights == pytest.approx(entries.mean().item())


@pytest.mark.parametrize("function", [analysis.eigenvalues, analysis.trace, analysis.density, analysis.diagonal])
def test_a_function_must_tell_its_size_and_keep_it(function):
    with pytest.raises(curvgan.CurvganError, match="like="):
        function(torch.neg)
    with pytest.raises(curvgan.CurvganError, match="returned shape"):
        function(lambda v: v[1:], like=torch.zeros(3))
    with pytest.raises(curvgan.CurvganError, match="must be 2 x 2"):
        function(torch.ones(2, 3))


@pytest.mark.parametrize("backend", oracles.EXACT)
@pytest.mark.parametrize("norm", [lambda: nn.BatchNorm1d(4), lambda: nn.LayerNorm(3), lambda: nn.GroupNorm(2, 4)])
@pytest.mark.parametrize("frozen", ["weight", "bias", None])
def test_a_player_that_begins_with_a_norm_whose_input_needs_no_gradient(norm, frozen, backend):
    G, D, z = nn.Linear(2, 3).double(), norm().double(), torch.randn(5, 4, 2).double()
    if frozen:
        getattr(D, frozen).requires_grad_(False)
    game = curvgan.Game({"G": G, "D": D}, lambda: (D(G(z)) + z[..., :1]).sin().sum(), maximize="G", backend=backend)
    with game.linearize() as point:
        block = point.block("D", "G")
        assert error(block @ torch.eye(9).double(), oracles.dense_jacobian(game)[9:, :9]) < 1e-11


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
@pytest.mark.parametrize("backend", ["fast", "func", "compiled"])
def test_a_gpu_gives_what_the_cpu_gives(backend):
    def results(device, backend):
        torch.manual_seed(0)
        game, batch = games.general_sum(backend, device=device)
        found = []
        with game.linearize(*batch) as point:
            fisher = point.block("D", "D", kind="gauss-newton")
            found += [fisher @ point.grad("D"), point.block("G.3", "D.0") @ point.grad("D.0")]
            found += [analysis.diagonal(fisher, 2).value, torch.from_numpy(analysis.coupling(point, probes=2).norms)]
        method = curvgan.optim.Unrolled(game, torch.optim.SGD(game.parameters(), 0.1), steps=2)
        optimizer = curvgan.optim.Alternating(game, method)
        for _ in range(3):
            optimizer.step(*batch)
        return [own.cpu() for own in (*found, oracles.weights(game))]

    torch.testing.assert_close(results("cuda", backend), results("cpu", "autograd"))
