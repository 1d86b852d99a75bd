"""Scores of samples, against closed forms and other libraries."""

import importlib
import json
import os
import sys
import weakref
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import curvgan
from curvgan._runs.scores import reference, statistics


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("curvgan._kernels.disk_cache.cache_folder", lambda: tmp_path)


def flat(samples):
    return samples.flatten(1)


def frechet_by_scipy(x, y):
    (m1, c1), (m2, c2) = ((own.double().numpy().mean(0), np.cov(own.double().numpy().T)) for own in (x, y))
    return ((m1 - m2) ** 2).sum() + np.trace(c1 + c2) - 2 * np.sqrt(scipy.linalg.eigvals(c1 @ c2)).real.sum()


@pytest.mark.parametrize(("counts", "width", "offset"), [((530, 317), 7, 0), ((30, 250), 40, 0), ((400, 400), 3, 1e4)])
def test_the_frechet_distance_is_that_of_the_dense_formula(counts, width, offset, monkeypatch):
    monkeypatch.setattr(statistics, "MOST_KEPT", 150)
    x, y = (torch.randn(count, width) @ torch.randn(width, width) + offset for count in counts)
    found = curvgan.score(x.split(37), y, features=flat)
    assert found.frechet_distance == pytest.approx(frechet_by_scipy(x, y), rel=1e-6)
    assert (found.fake_count, found.real_count, found.fid) == (*counts, None)
    assert "FID" not in str(found) + found.to_csv().upper()


def test_the_other_scores_match_outside_references(torch_fidelity):
    x, y = torch.randn(60, 5), 1.3 * torch.randn(60, 5) + 0.5
    found = curvgan.score(x, y, features=flat)
    assert found.kid == pytest.approx(torch_fidelity.metric_kid.kernel_mmd(x.numpy(), y.numpy()), rel=1e-4)
    theirs = torch_fidelity.metric_prc.calculate_precision_recall_full(x, y)
    assert (found.precision, found.recall) == pytest.approx(theirs)
    expected = scipy.stats.wasserstein_distance(x[:, 0], y[:, 0])
    assert curvgan.score(x[:, :1], y[:, :1]).sliced_distance == pytest.approx(expected)


def test_the_default_features_tell_real_from_blurred_and_collapsed_images():
    real, other = curvgan.data.fashion_mnist(600, size=32)[0].chunk(2)
    blurred = torch.nn.functional.avg_pool2d(other, 3, 1, 1, count_include_pad=False)
    same, soft, collapsed = (curvgan.score(fake, real) for fake in (other, blurred, other[:3].repeat(100, 1, 1, 1)))
    assert abs(same.kid) < 0.2 * min(soft.kid, collapsed.kid)
    assert same.frechet_distance < 0.5 * min(soft.frechet_distance, collapsed.frechet_distance)
    assert same.recall > 0.7 > 0.1 > collapsed.recall


def test_data_that_is_sorted_by_class_scores_as_if_it_were_shuffled(monkeypatch):
    monkeypatch.setattr(statistics, "MOST_KEPT", 300)
    real, fake = (torch.randn(3000, 2) + 8 * (torch.arange(3000) % 3)[:, None] for _ in range(2))
    found = curvgan.score(fake, real[real[:, 0].argsort()])
    assert min(found.precision, found.recall) > 0.9
    assert abs(found.kid) < 0.05


def test_what_is_held_does_not_grow_with_the_count(monkeypatch):
    monkeypatch.setattr(statistics, "MOST_KEPT", 200)
    alive, held, pairs = weakref.WeakSet(), [], []
    plain = reference.pair_scores
    monkeypatch.setattr(reference, "pair_scores", lambda a, b: pairs.append(len(a) * len(b)) or plain(a, b))

    def stream():
        for _ in range(50):
            batch = torch.randn(100, 4)
            alive.add(batch.untyped_storage())
            held.append(len(alive))
            yield batch

    assert curvgan.score(stream(), stream()).fake_count == 5000
    assert (max(held) <= 4, max(pairs)) == (True, 200 * 200)


def test_the_real_side_is_cached_by_its_contents_and_by_what_the_network_does():
    real, fake, network, seen = torch.randn(400, 6), torch.randn(50, 6), nn.Linear(6, 3), []

    def features(x):
        seen.append(len(x))
        return network(x)

    def rows_seen(data):
        seen.clear()
        found = curvgan.score(fake, data, features=features)
        assert found.frechet_distance == pytest.approx(
            frechet_by_scipy(*network(torch.cat([fake, real])).detach().split([50, 400])), rel=1e-4
        )
        return sum(seen)

    assert rows_seen(real) > 400
    assert rows_seen(real.numpy()) < 100
    assert rows_seen(DataLoader(TensorDataset(real, torch.zeros(400)), 7, shuffle=True)) < 100
    real[123, 4] += 30
    assert rows_seen(real) > 400
    network.weight.data[0, 0] += 1
    assert rows_seen(real) > 400
    for file in Path().glob("statistics-*"):
        file.write_bytes(file.read_bytes()[:-9])
    assert rows_seen(real) > 400


@pytest.mark.usefixtures("undrawn")
def test_a_run_is_scored_against_all_its_data_and_by_a_function_in_a_file():
    pixels = np.random.default_rng(0).integers(256, size=(150, 16, 16), dtype=np.uint8)
    np.save("images.npy", pixels)
    Path("own.py").write_text("def corner(images):\n    return images[:, 0, 0, :3]")
    run = curvgan.train(data="images.npy", width=2, image_size=16, steps=1)
    found = run.score("own.py:corner", 130, real_count=1000)
    expected = frechet_by_scipy(run.sample(130)[:, 0, 0, :3], torch.tensor(pixels[:, 0, :3] / 127.5 - 1))
    assert (found.real_count, found.frechet_distance) == (150, pytest.approx(expected, rel=1e-5))


def test_images_score_the_same_however_they_are_given():
    pixels = torch.randint(256, (2, 20, 1, 16, 16), dtype=torch.uint8)
    expected = curvgan.score(*(pixels / 127.5 - 1)).to_dict()
    batches = [{"label": torch.zeros(10), "image": part} for part in pixels[0].split(10)]
    for fake, real in ((pixels[0, :, 0].numpy(), TensorDataset(pixels[1])), (iter(batches), iter(pixels[1].split(6)))):
        assert curvgan.score(fake, real).to_dict() == pytest.approx(expected)


def test_samples_are_clipped_only_where_the_data_is_in_range():
    real = torch.randn(40, 1, 16, 16)
    assert curvgan.score(real, real, features=flat).frechet_distance < 1e-9
    real = real / 2
    assert curvgan.score(real, real.clamp(-1, 1), features=flat).frechet_distance < 1e-9


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("form", ["module", "closure", "file"])
def test_a_network_of_ones_own_runs_in_eval_mode_and_is_left_as_it_was(form):
    network = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.Dropout())
    torch.jit.script(network).save("features.pt")
    x, y = torch.rand(2, 50, 3, 8, 8) * 2 - 1
    found = curvgan.score(
        x, y, features={"module": network, "closure": lambda x: network(x), "file": "features.pt"}[form]
    )
    assert (network[1].training, int(network[1].num_batches_tracked)) == (True, 0)
    assert found.frechet_distance == pytest.approx(
        frechet_by_scipy(*(flat(network.eval()(v)).detach() for v in (x, y)))
    )


class LikeStyleGans(nn.Module):
    def forward(self, img: torch.Tensor, return_features: bool = False):
        return img.float().mean([2, 3]) if return_features else torch.zeros(len(img), 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_stylegans_file_gets_bytes():
    torch.jit.script(LikeStyleGans()).save("detector.pt")
    x, y = torch.randint(256, (2, 50, 3, 4, 4), dtype=torch.uint8)
    expected = frechet_by_scipy(x.float().mean((2, 3)), y.float().mean((2, 3)))
    assert curvgan.score(x, y, features=Path("detector.pt")).frechet_distance == pytest.approx(expected)
    with pytest.raises(curvgan.CurvganError, match="needs -1 for black"):
        curvgan.score(x.float(), y.float(), features="detector.pt")
    with pytest.warns(curvgan.CurvganWarning, match=r"2 \* x - 1"):
        curvgan.score(x / 255, y / 255, features="detector.pt")


@pytest.mark.filterwarnings("ignore")
def test_a_pretrained_network_gets_its_own_size_and_normalisation():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    network = transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=8, **sizes)).eval()
    network.save_pretrained("vit")
    x, y = torch.randint(256, (2, 30, 3, 16, 16), dtype=torch.uint8)
    with pytest.raises(curvgan.CurvganError, match="image processor"):
        curvgan.score(x, y, features="vit")
    own = {"image_processor_type": "ViTImageProcessor", "size": 16, "image_mean": [0.1] * 3, "image_std": [0.9] * 3}
    Path("vit/preprocessor_config.json").write_text(json.dumps(own))
    sides = (network(pixel_values=(side / 255 - 0.1) / 0.9).last_hidden_state[:, 0].detach() for side in (x, y))
    assert curvgan.score(x, y, features="vit").frechet_distance == pytest.approx(frechet_by_scipy(*sides), rel=1e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["Swin", "SiglipVision"])
def test_a_network_without_a_class_token_gives_its_pooled_features(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "Swin": {"embed_dim": 8, "depths": [1], "num_heads": [1], "window_size": 2},
        "SiglipVision": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
    }
    config = getattr(transformers, f"{kind}Config")(image_size=16, patch_size=4, **sizes[kind])
    network = getattr(transformers, f"{kind}Model")(config).eval()
    network.save_pretrained("net")
    own = {"image_processor_type": "ViTImageProcessor", "size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    Path("net/preprocessor_config.json").write_text(json.dumps(own))
    x, y = torch.randint(256, (2, 30, 3, 16, 16), dtype=torch.uint8)
    sides = (network(pixel_values=side / 127.5 - 1).pooler_output.detach() for side in (x, y))
    assert curvgan.score(x, y, features="net").frechet_distance == pytest.approx(frechet_by_scipy(*sides), rel=1e-3)


def test_samples_in_another_range_are_not_clamped_into_that_of_the_data():
    real, fake = curvgan.data.fashion_mnist(100)[0].chunk(2)
    for other in ((fake + 1) * 127.5, (fake - fake.mean()) / fake.std() * 2):
        with pytest.raises(curvgan.CurvganError, match="Bring both"):
            curvgan.score(other, real)
    with pytest.warns(curvgan.CurvganWarning, match="from 0 to 1"):
        curvgan.score((fake + 1) / 2, real)
    assert curvgan.score(1.2 * fake, real) == curvgan.score((1.2 * fake).clamp(-1, 1), real)


def test_the_sliced_distance_does_not_depend_on_the_order_of_the_larger_side():
    real = curvgan.data.mixture("ring", 4000)
    in_order = real[real[:, 0].argsort()]
    assert curvgan.score(real[:1000], in_order).sliced_distance < 0.05


def test_the_cache_drops_the_statistics_that_were_used_longest_ago(monkeypatch, tmp_path):
    monkeypatch.setattr("curvgan._kernels.disk_cache.cache_folder", lambda: tmp_path)
    fake, *reals = curvgan.data.fashion_mnist(80)[0].chunk(4)
    entries = []
    for age, real in zip((2, 1), reals, strict=False):
        curvgan.score(fake, real)
        (entry,) = set(tmp_path.glob("statistics-*")) - set(entries)
        os.utime(entry, (0, 1e9 - age))
        entries.append(entry)
    monkeypatch.setattr("curvgan._runs.scores.statistics.MOST_CACHED_BYTES", 2.5 * entry.stat().st_size)
    curvgan.score(fake, reals[0])
    curvgan.score(fake, reals[2])
    assert [entry.exists() for entry in entries] == [True, False]


@pytest.fixture
def torch_fidelity(monkeypatch):
    """It imports torchvision, which its Inception and its scores do not use."""
    if importlib.util.find_spec("torch_fidelity") is None:
        pytest.skip("needs torch-fidelity")
    with monkeypatch.context() as patch:
        for name in ("", ".datasets", ".transforms", ".transforms.functional"):
            patch.setitem(sys.modules, f"torchvision{name}", MagicMock(CIFAR10=object, CIFAR100=object, STL10=object))
        return importlib.import_module("torch_fidelity")


@pytest.fixture
def stand_in_weights(torch_fidelity, monkeypatch, tmp_path):
    """They lie where the published ones would, so nothing is downloaded."""
    module = importlib.import_module("torch_fidelity.feature_extractor_inceptionv3")
    with monkeypatch.context() as patch:
        patch.setattr(module, "load_state_dict_from_url", MagicMock())
        patch.setattr(module.FeatureExtractorInceptionV3, "load_state_dict", MagicMock())
        network = module.FeatureExtractorInceptionV3("stand-in", ["2048"])
    for convolution in (own for own in network.modules() if isinstance(own, nn.Conv2d)):
        nn.init.kaiming_normal_(convolution.weight)  # so that the images still differ after 47 layers
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    Path("hub/checkpoints").mkdir(parents=True)
    torch.save(network.state_dict(), Path("hub/checkpoints", module.URL_INCEPTION_V3.rpartition("/")[2]))


class Images(torch.utils.data.Dataset):
    def __init__(self, pixels):
        self.pixels = pixels

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.pixels[index].expand(3, -1, -1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_inception_gives_the_librarys_own_fid(torch_fidelity, stand_in_weights):
    real, fake = ((curvgan.data.fashion_mnist(32)[0] + 1) * 127.5).round().byte().chunk(2)
    options = {"cuda": False, "verbose": False, "save_cpu_ram": True}
    expected = torch_fidelity.calculate_metrics(input1=Images(fake), input2=Images(real), fid=True, **options)
    with pytest.warns(curvgan.CurvganWarning, match="does not hold the published weights"):
        found = curvgan.score(fake / 127.5 - 1, real, features="inception")
    assert found.fid == found.to_dict()["fid"] == pytest.approx(expected["frechet_inception_distance"], rel=1e-3)
    assert (found.fid > 1, "FID" in str(found)) == (True, True)
    torch.save(Images(real), next(Path("hub/checkpoints").iterdir()))
    with pytest.raises(curvgan.CurvganError, match="Cannot load Inception's weights"):
        curvgan.score(fake, real, features="inception")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("fake_on", "real_on", "device", "expected"),
    [
        ("cuda", "cpu", None, "cuda"),
        ("cpu", "cuda", None, "cuda"),
        ("cpu", "cpu", "cuda", "cuda"),
        ("cuda", "cuda", "cpu", "cpu"),
    ],
)
def test_features_are_computed_where_the_samples_lie_or_where_the_user_says(fake_on, real_on, device, expected):
    (fake, real), seen = torch.randn(2, 30, 4), set()

    def features(rows):
        seen.add(rows.device.type)
        return rows.tanh()

    dataset = torch.utils.data.TensorDataset(real.to(real_on))
    found = curvgan.score(iter(fake.to(fake_on).split(7)), dataset, features=features, device=device)
    assert seen == {expected}
    on_a_cpu = curvgan.score(fake, real, features=features)
    assert (found.frechet_distance, found.kid) == pytest.approx((on_a_cpu.frechet_distance, on_a_cpu.kid), rel=1e-3)


@pytest.mark.parametrize("device", ["gpu", "xpu", 1.5])
def test_a_device_that_is_not_there_is_refused(device):
    with pytest.raises(curvgan.CurvganError, match="Name one that this machine has"):
        curvgan.score(POINTS, POINTS, device=device)


POINTS, PICTURES = torch.zeros(20, 2), torch.zeros(20, 3, 8, 8)


@pytest.mark.parametrize(
    ("fake", "real", "features", "message"),
    [
        (POINTS[:5], POINTS, "random", "a score needs 12"),
        (POINTS, [], "random", "There are 0"),
        (POINTS / 0, POINTS, "random", "not finite"),
        (POINTS, "photos", "random", "not a str"),
        (PICTURES, PICTURES[..., :6], "random", "Bring both to one size"),
        (PICTURES.permute(0, 2, 3, 1), PICTURES, "random", "channels first"),
        (list(PICTURES), PICTURES, "random", "torch.stack"),
        (POINTS, POINTS, "inception", "for grey or colour images"),
        (POINTS, POINTS, "missing.pt", "torch.jit.save"),
        (POINTS, POINTS, lambda x: (x, x), "returned a tuple"),
        (POINTS, POINTS, lambda x: x.log(), "features are not finite"),
    ],
)
def test_bad_input_is_refused(fake, real, features, message):
    with pytest.raises(curvgan.CurvganError, match=message):
        curvgan.score(fake, real, features=features)
