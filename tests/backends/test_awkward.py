import pytest
import torch

import curvgan
from tests.helpers import awkward, oracles
from tests.helpers.refusals import BACKENDS, DIRECTIONS, assert_right_or_refused, probe

pytestmark = pytest.mark.filterwarnings(
    "ignore:None of the inputs have requires_grad", "ignore:There is a performance drop"
)
NEEDS_SPARSE = pytest.mark.real_gpu(reason="the device in the host's memory has no sparse tensors")


@pytest.mark.parametrize("name", awkward.CASES)
def test_every_game_couples_its_players(name):
    """Or a backend that returned zeros would pass."""
    if awkward.CASES[name].refused_by != awkward.ALL:
        assert all(1e-6 < probe(name, *direction, "cpu")[1].norm() < 1e6 for direction in DIRECTIONS)


@pytest.mark.parametrize("name", awkward.CASES)
def test_every_backend_is_right_or_refuses(name):
    for backend in BACKENDS:
        assert_right_or_refused(name, backend)


@pytest.mark.cuda
@pytest.mark.parametrize("name", [pytest.param(n, marks=NEEDS_SPARSE if "sparse" in n else ()) for n in awkward.CASES])
def test_on_a_gpu(name):
    for backend in BACKENDS:
        assert_right_or_refused(name, backend, "cuda")


@pytest.mark.parametrize("name", [name for name, case in awkward.CASES.items() if "fast" not in case.refused_by])
def test_in_float32_a_point_is_one_plain_call_and_passes_the_check(name):
    plain = awkward.build(name, dtype=torch.float32)
    with torch.compiler.set_stance("force_eager"):
        values = plain.loss()
    expected = oracles.snapshot(*plain.members.modules)
    game = awkward.build(name, dtype=torch.float32)
    report = curvgan.check(game, backends=["fast"])
    assert report.ok, report.problems
    with game.linearize() as point:
        torch.testing.assert_close(point.losses, {key: value.detach() for key, value in values.items()})
    torch.testing.assert_close(oracles.snapshot(*game.members.modules), expected)
