// PyTorch's CUDA build reaches `_cudnn_rnn` through these stubs. `libraries.py` has that operator's kernel.
#pragma once

#include <ATen/native/RNN.h>
#include <ATen/ops/_cudnn_rnn.h>

#include "device.h"

namespace host_cuda {

enum Mode { RELU, TANH, LSTM, GRU };

std::tuple<Tensor, Tensor, Tensor> recurrent(Mode mode, const Tensor& input, const Tensor& batch_sizes, TensorList state,
                                             TensorList weights, bool has_biases, int64_t layers, double dropout,
                                             bool train, bool bidirectional, bool batch_first) {
  // As in the real one, the weights' storage is handed over as one buffer.
  Tensor buffer = at::empty({0}, weights[0].options()).set_(weights[0].storage());
  int64_t hidden = state.back().size(2);
  int64_t projected = state[0].size(2) == hidden ? 0 : state[0].size(2);
  Tensor cell = mode == LSTM ? state[1] : Tensor();
  IntArrayRef sizes;
  if (batch_sizes.defined()) sizes = IntArrayRef(batch_sizes.data_ptr<int64_t>(), batch_sizes.numel());
  auto [output, last_hidden, last_cell, reserve, flat] =
      at::_cudnn_rnn(input, weights, (has_biases ? 4 : 2) + (projected > 0), buffer, state[0], cell, mode, hidden,
                     projected, layers, batch_first, dropout, train, bidirectional, sizes, Tensor());
  return {output, last_hidden, last_cell};
}

template <Mode mode>
void serve(auto& stub, auto& packed_stub) {
  stub.set_cuda_dispatch_ptr(+[](Tensor& output, Tensor& last, const Tensor& input, const Tensor& first,
                                 TensorList weights, bool biases, int64_t layers, double dropout, bool train, bool both,
                                 bool batch_first) {
    std::tie(output, last, std::ignore) =
        recurrent(mode, input, {}, first, weights, biases, layers, dropout, train, both, batch_first);
  });
  packed_stub.set_cuda_dispatch_ptr(+[](Tensor& output, Tensor& last, const Tensor& input, const Tensor& sizes,
                                        const Tensor& first, TensorList weights, bool biases, int64_t layers,
                                        double dropout, bool train, bool both) {
    std::tie(output, last, std::ignore) =
        recurrent(mode, input, sizes, first, weights, biases, layers, dropout, train, both, false);
  });
}

void serve_recurrent_layers() {
  using namespace at::native;
  serve<RELU>(rnn_relu_cudnn_stub, rnn_relu_packed_cudnn_stub);
  serve<TANH>(rnn_tanh_cudnn_stub, rnn_tanh_packed_cudnn_stub);
  serve<GRU>(gru_cudnn_stub, gru_packed_cudnn_stub);
  lstm_cudnn_stub.set_cuda_dispatch_ptr([](Tensor& output, Tensor& last, Tensor& cell, const Tensor& input,
                                           TensorList first, TensorList weights, bool biases, int64_t layers,
                                           double dropout, bool train, bool both, bool batch_first) {
    std::tie(output, last, cell) =
        recurrent(LSTM, input, {}, first, weights, biases, layers, dropout, train, both, batch_first);
  });
  lstm_packed_cudnn_stub.set_cuda_dispatch_ptr([](Tensor& output, Tensor& last, Tensor& cell, const Tensor& input,
                                                  const Tensor& sizes, TensorList first, TensorList weights, bool biases,
                                                  int64_t layers, double dropout, bool train, bool both) {
    std::tie(output, last, cell) =
        recurrent(LSTM, input, sizes, first, weights, biases, layers, dropout, train, both, false);
  });
}

}  // namespace host_cuda
