import pytest
import torch

import curvgan


@pytest.mark.parametrize("size", [16, 32, 64, 128])
def test_dcgan_fits_its_size(size):
    G, D = curvgan.models.dcgan(size=size, channels=2, width=2)
    images = G(torch.randn(3, *G.latent_shape))
    assert (images.shape, D(images).shape) == ((3, 2, size, size), (3,))


def test_dcgan_has_the_published_parameter_counts():
    assert [sum(p.numel() for p in net.parameters()) for net in curvgan.models.dcgan()] == [3_576_704, 2_765_568]


def test_the_sample_is_the_start_of_fashion_mnist():
    images, labels = curvgan.data.fashion_mnist()
    assert (images.shape, images.min(), images.max()) == ((2048, 1, 28, 28), -1, 1)
    assert labels[:10].tolist() == [9, 0, 0, 3, 0, 2, 7, 2, 5, 5]
    assert float((images.mean() + 1) / 2) == pytest.approx(0.286, abs=0.005)
