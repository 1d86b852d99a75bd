// Runs the CPU's kernel on the host's aliases, with a GPU's random numbers and rounding.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include "aliases.h"

namespace host_cuda {

using torch::jit::Stack;

enum class Tf32 { NEVER, IF_ALLOWED, ALWAYS };
std::atomic<Tf32> tf32 = Tf32::NEVER;

// Inside a kernel, no layer of the dispatcher above the backend is at work.
struct InsideAKernel {
  c10::impl::ExcludeDispatchKeyGuard excluded{
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks |
      DispatchKeySet({DispatchKey::Functionalize, DispatchKey::Tracer, DispatchKey::FuncTorchDynamicLayerFrontMode,
                      DispatchKey::FuncTorchDynamicLayerBackMode})};
};

Tensor with_ten_bits(const Tensor& tensor) {
  return tensor.view(kInt).add(1 << 12).bitwise_and(-(1 << 13)).view(kFloat);
}

void round_as_tf32(const std::string& name, Stack& stack) {
  int operands = name == "_convolution" ? 2 : name == "convolution_backward" ? 3 : 0;
  if (!operands || tf32 == Tf32::NEVER || stack[0].toTensor().scalar_type() != kFloat) return;
  if (tf32 == Tf32::IF_ALLOWED && !globalContext().allowTF32CuDNN(Float32Op::CONV)) return;
  for (int place = 0; place < operands; place++) stack[place] = with_ten_bits(stack[place].toTensor());
}

// Returns the generator that a random operator draws from, and takes it out of the arguments.
Generator take_generator(Stack& stack, Device device) {
  for (IValue& value : stack) {
    if (value.isGenerator()) return std::exchange(value, IValue()).toGenerator();
  }
  return default_generators[device.index()];
}

// While this exists, the host's generator gives the numbers that belong to the device generator's seed and count.
class Drawing {
 public:
  Drawing(const Generator& generator, int64_t entries) {
    auto* counting = check_generator<CountingGenerator>(generator);
    host_.set_current_seed(c10::hash_combine(counting->key * 0x9E3779B97F4A7C15 >> 32, counting->offset));
    counting->offset += 4 + entries / 16 * 4;
  }

  ~Drawing() { host_.set_state(state_); }

 private:
  static inline std::mutex mutex_;
  std::lock_guard<std::mutex> lock_{mutex_};
  Generator host_ = at::detail::getDefaultCPUGenerator();
  Tensor state_ = host_.get_state();
};

// One call of a kernel. The arguments hold the host's aliases.
struct Launch {
  OperatorHandle op;
  Stack arguments;
  std::optional<Generator> generator;

  Stack run() const {
    InsideAKernel inside;
    Stack stack = arguments;
    std::optional<Drawing> drawing;
    if (generator) drawing.emplace(*generator, tensors_in(stack)[0].numel());
    round_as_tf32(name_of(op), stack);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
    return stack;
  }
};

}  // namespace host_cuda
