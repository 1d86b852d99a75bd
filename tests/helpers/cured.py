"""A call of each function that has a cure."""

from itertools import product

import torch
import torch.nn.functional as F

INDICES, OFFSETS = torch.tensor([0, 2, 2, 1, 3]), torch.tensor([0, 2, 2, 4])


CURED = {
    **{
        f"grid_sample {mode} {padding} {corners}": lambda x, o=(mode, padding, corners): F.grid_sample(
            x.view(1, 2, 3, 2), 2 * x.view(1, 3, 2, 2).sin(), *o
        )
        for mode, padding, corners in product(
            ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"), (False, True)
        )
    },
    "grid_sample 3d": lambda x: F.grid_sample(x.view(1, 1, 2, 3, 2), x.view(1, 2, 1, 2, 3), align_corners=False),
    **{f"bag {m}": lambda x, m=m: F.embedding_bag(INDICES, x, OFFSETS, mode=m) for m in ("sum", "mean", "max")},
    "weighted bag": lambda x: F.embedding_bag(INDICES, x, OFFSETS, mode="sum", per_sample_weights=x.flatten()[:5]),
    "last offset": lambda x: F.embedding_bag(INDICES, x, torch.tensor([0, 2, 5]), include_last_offset=True),
    **{
        f"segment {how}": lambda x, how=how: torch.segment_reduce(x, how, lengths=torch.tensor([1, 0, 3]), initial=0.5)
        for how in ("sum", "mean", "max", "prod")
    },
    "overlapping unpool": lambda x: F.max_unpool1d(*F.max_pool1d(x.view(1, 1, 12), 3, 1, return_indices=True), 3, 1),
    "ctc": lambda x: F.ctc_loss(x.view(3, 2, 2).log_softmax(2), torch.tensor([1, 1, 1]), (3, 2), (2, 1)),
    "impossible ctc": lambda x: F.ctc_loss(
        x.view(2, 2, 3).log_softmax(2), torch.tensor([[1, 1], [1, 2]]), (2, 2), (2, 2), 0, "none", True
    ),
    "weighted margin": lambda x: F.multi_margin_loss(x, INDICES[:4], weight=x.new_tensor([1, 2, 3]), reduction="none"),
    "prod at zero": lambda x: (x * x.new_tensor([1, 1, 0, 1])[:, None]).prod(axis=0, keepdims=True) + x.prod(0),
    "roots at zero": lambda x: (
        (y := x * x.new_tensor([1, 1, 0, 1])[:, None]).norm(dim=1) + y.std(1) + y.square().sum(1).sqrt()
    ),
    "logcumsumexp": lambda x: x.logcumsumexp(0),
    "norms": lambda x: torch.linalg.norm(x, axis=1) + x.norm() + torch.linalg.matrix_norm(x) + x.norm(3, 1),
    "distances": lambda x: F.cosine_similarity(x, x[:1] ** 2) + F.pairwise_distance(x, x.sin()) + x.dist(x.cos()),
    "std": lambda x: sum(torch.std_mean(x, 0, correction=0)) + x.std(),
    "weight norm": lambda x: torch._weight_norm(x, x[:1] ** 2, 1),
}
