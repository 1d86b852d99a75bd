"""The operators that only CUDA has, written in those that the CPU has too."""

import weakref
from contextlib import contextmanager
from functools import wraps
from itertools import count

import torch

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_LAYERS = torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru  # These are in the order of cuDNN's modes.
# A fresh thread has these dispatch keys switched on and off.
_USUAL_KEYS = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
# By the number in its reserve, each recurrent call's operands and results, which autograd connects.
_recurrent_calls = {}
_numbers = count()


def kernel(function):
    @wraps(function)
    def unseen(*args):
        with (
            torch._C.DisableTorchFunction(),
            torch._C._ForceDispatchKeyGuard(*_USUAL_KEYS),
            torch._C._DisableTorchDispatch(),
            torch.no_grad(),
        ):
            return function(*args)

    for overload in {"default", "Tensor"}.intersection(getattr(aten, function.__name__).overloads()):
        _library.impl(getattr(getattr(aten, function.__name__), overload), unseen, "CUDA")


@kernel
def cudnn_batch_norm(x, *others):
    return *aten.native_batch_norm(x, *others), x.new_empty(0, dtype=torch.uint8)


@kernel
def cudnn_batch_norm_backward(x, gradient, weight, running_mean, running_var, mean, scale, eps, reserve):
    statistics = running_mean, running_var, mean, scale
    return aten.native_batch_norm_backward(gradient, x, weight, *statistics, True, eps, [True] * 3)


@kernel
def cudnn_grid_sampler(x, grid):
    return aten.grid_sampler_2d(x, grid, 0, 0, True)


@kernel
def cudnn_grid_sampler_backward(x, grid, gradient):
    return aten.grid_sampler_2d_backward(gradient, x, grid, 0, 0, True, [True, True])


@kernel
def _use_cudnn_ctc_loss(*_):
    return False


@kernel
def _use_miopen_ctc_loss(*_):
    return False


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_step(gates, cell):
    admitted, kept, candidate, shown = gates.chunk(4, 1)
    cell = kept.sigmoid() * cell + admitted.sigmoid() * candidate.tanh()
    return shown.sigmoid() * cell.tanh(), cell


def _gru_step(of_input, of_hidden, hidden):
    reset, update, _ = (of_input + of_hidden).sigmoid().chunk(3, 1)
    return torch.lerp((of_input.chunk(3, 1)[2] + reset * of_hidden.chunk(3, 1)[2]).tanh(), hidden, update)


def _pullback(results, operands, seeds):
    seeds = [torch.zeros_like(own) if seed is None else seed for own, seed in zip(results, seeds, strict=False)]
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(results, operands, seeds, retain_graph=True)


def _leaves(tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


@kernel
def _thnn_fused_lstm_cell(of_input, of_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(of_input, input_bias) + _biased(of_hidden, hidden_bias)
    return *_lstm_step(gates, cell), gates


@kernel
def _thnn_fused_lstm_cell_backward_impl(for_hidden, for_cell, cell, _, workspace, has_bias):
    with torch.enable_grad():
        operands = _leaves([workspace, cell])
        of_gates, of_cell = _pullback(_lstm_step(*operands), operands, [for_hidden, for_cell])
    return of_gates, of_cell, of_gates.sum(0) if has_bias else None


@kernel
def _thnn_fused_gru_cell(of_input, of_hidden, hidden, input_bias=None, hidden_bias=None):
    operands = _biased(of_input, input_bias), _biased(of_hidden, hidden_bias), hidden
    return _gru_step(*operands), torch.cat(operands, 1)


@kernel
def _thnn_fused_gru_cell_backward(seed, workspace, has_bias):
    with torch.enable_grad():
        operands = _leaves(workspace.split(3 * seed.shape[1], 1))
        gradients = _pullback([_gru_step(*operands)], operands, [seed])
    return *gradients, *(gates.sum(0) if has_bias else None for gates in gradients[:2])


@contextmanager
def _without_cudnn():
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


@kernel
def _cudnn_rnn(x, weights, per_layer, buffer, hidden, cell, mode, _, projected, layers, batch_first, *settings):
    dropout, train, bidirectional, batch_sizes, _ = settings
    x, *state = _leaves([x, hidden] if cell is None else [x, hidden, cell])
    weights = _leaves(weights)
    has_biases = per_layer >= 4
    arguments = state[0] if cell is None else state, weights, has_biases, layers, dropout, train, bidirectional
    # The caller's hooks must not see what is saved inside a kernel.
    with torch.enable_grad(), _without_cudnn(), torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
        if batch_sizes:
            results = _LAYERS[mode](x, torch.tensor(batch_sizes, device="cpu"), *arguments)
        else:
            results = _LAYERS[mode](x, *arguments, batch_first)
    reserve = x.new_full([1], number := next(_numbers), dtype=torch.int64).view(torch.uint8)
    _recurrent_calls[number] = [x, *state, *weights], results, train
    weakref.finalize(reserve.untyped_storage(), _recurrent_calls.pop, number)
    last_cell = x.new_empty(0) if cell is None else results[2].clone()
    return results[0].clone(), results[1].clone(), last_cell, reserve, buffer.clone()


@kernel
def _cudnn_rnn_backward(x, weights, per_layer, buffer, hidden, cell, output, *others):
    operands, results, train = _recurrent_calls[others[-2].view(torch.int64).item()]
    if not train:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    gradients = _pullback(results, operands, others[:3])
    return *gradients[:2], None if cell is None else gradients[2], list(gradients[-len(weights) :])
