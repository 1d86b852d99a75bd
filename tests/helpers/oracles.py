"""References in plain PyTorch that share no code with the package."""

import torch
from torch.utils.flop_counter import FlopCounterMode

EXACT = ("autograd", "func", "fast")


def error(value, reference):
    return float((value.double() - reference.double()).norm() / reference.double().norm())


def flat(tensors):
    return torch.cat([tensor.to_dense().reshape(-1) for tensor in tensors])


def grad(output, inputs, **options):
    if not output.requires_grad:
        return flat(torch.zeros_like(tensor) for tensor in inputs)
    return flat(torch.autograd.grad(output, inputs, retain_graph=True, materialize_grads=True, **options))


def player_losses(game, *batch):
    losses = game.loss(*batch)
    losses = losses[0] if isinstance(losses, tuple) else losses
    if game.maximize is None:
        return losses
    return {player: -losses if player == game.maximize else losses for player in game.players}


def field(game, *batch, create_graph=False):
    losses = player_losses(game, *batch)
    return flat(grad(losses[player], game.parameters(player), create_graph=create_graph) for player in game.players)


def dense_jacobian(game, *batch):
    """Row by row, with stock double backward."""
    return torch.stack([grad(entry, game.parameters()) for entry in field(game, *batch, create_graph=True)])


def slices(game):
    ends = torch.tensor([0] + [sum(p.numel() for p in game.parameters(name)) for name in game.players]).cumsum(0)
    return {name: slice(int(ends[i]), int(ends[i + 1])) for i, name in enumerate(game.players)}


def weights(game):
    return flat(parameter.detach() for parameter in game.parameters())


def shift(parameters, vector):
    with torch.no_grad():
        for parameter, part in zip(parameters, vector.split([p.numel() for p in parameters]), strict=True):
            parameter += part.view(parameter.shape)


def convolution_flops(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()  # with the matrix product that stands in for a thin convolution


def snapshot(*modules):
    """Everything that a call could disturb."""
    state = [torch.get_rng_state().clone()]
    for module in modules:
        state += [tensor.clone() for tensor in module.state_dict().values()]
        state += [torch.tensor(float("inf")) if p.grad is None else p.grad.clone() for p in module.parameters()]
        state += [
            torch.tensor([m.training, len(m._forward_hooks), len(m._forward_pre_hooks)]) for m in module.modules()
        ]
    hooks = torch.nn.modules.module
    return [*state, torch.tensor([len(hooks._global_forward_hooks), len(hooks._global_forward_pre_hooks)])]


def same(first, second):
    return len(first) == len(second) and all(map(torch.equal, first, second))
