// The one kernel that serves every operator of the device.
#pragma once

#include "graph.h"

namespace host_cuda {

// The launches and the waits of all threads, a line each, while somebody is counting.
struct Log {
  std::mutex mutex;
  std::optional<std::string> lines;

  void add(const char* kind, const std::string& name, int times) {
    std::lock_guard lock(mutex);
    for (; lines && times > 0; times--) *lines += c10::str(kind, " ", name, "\n");
  }
} event_log;

std::vector<Tensor> written_by(const OperatorHandle& op, Arguments arguments) {
  std::vector<Tensor> written;
  for (size_t place = 0; place < arguments.size(); place++) {
    const c10::Argument& declared = op.schema().arguments()[place];
    // BatchNorm does not declare that it writes its statistics.
    if ((declared.alias_info() && declared.alias_info()->isWrite()) || declared.name().starts_with("running_")) {
      std::ranges::copy(tensors_in(arguments[place]), std::back_inserter(written));
    }
  }
  return written;
}

// Returns the device of a call. Only scalars, indices and the two sides of a copy may lie elsewhere.
Device device_of(const OperatorHandle& op, Arguments arguments) {
  std::vector<Tensor> tensors = tensors_in(arguments);
  auto first = std::ranges::find_if(tensors, &Tensor::is_cuda);
  Device device = first == tensors.end() ? current_device() : first->device();
  for (const IValue& value : arguments) {
    if (value.isDevice() && value.toDevice().has_index()) device = value.toDevice();
  }
  std::string name = name_of(op);
  if (name == "copy_" || takes_indices(name) || name.starts_with("_ctc_loss")) return device;
  std::erase_if(tensors, [](const Tensor& tensor) { return tensor.is_cpu() && tensor.dim() == 0; });
  std::ranges::copy(written_by(op, arguments), std::back_inserter(tensors));
  for (const Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.device() == device, "Expected all tensors to be on the same device, but found at least two ",
                "devices, ", device, " and ", tensor.device(), "! (in ", name, ")");
  }
  return device;
}

void require_capturable(const OperatorHandle& op, Arguments arguments) {
  if (waits(op, arguments) || is_transfer(name_of(op), arguments)) {
    capturing->is_void = true;
    TORCH_CHECK(false, "CUDA error: operation not permitted when stream is capturing (in ", name_of(op), ")");
  }
}

void require_usable(const Generator& generator, Device device) {
  bool is_default = generator == default_generators[device.index()];
  TORCH_CHECK(is_default || !capturing, "Attempt to increase offset for a CUDA generator not in capture mode.");
  TORCH_CHECK(!is_default || capturing || !is_generator_capturing,
              "Offset increment outside graph capture encountered unexpectedly.");
}

void kernel(const OperatorHandle& op, Stack* stack) {
  Stack given = torch::jit::pop(*stack, op.schema().arguments().size());
  Device device = device_of(op, given);
  int launches = launches_of(op, given);
  if (capturing) {
    require_capturable(op, given);
  } else {
    event_log.add("launch", name_of(op), launches);
    event_log.add("wait", name_of(op), waits(op, given));
  }

  Aliases aliases;
  auto for_the_kernel = [&](const Tensor& tensor) {
    InsideAKernel inside;
    // A scalar on the host is passed by value, so a graph keeps the value that it had in the capture.
    bool is_frozen = capturing && tensor.is_cpu() && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
    return is_frozen ? tensor.clone() : aliases.on_the_host(tensor);
  };
  Launch launch{op};
  for (const IValue& value : given) {
    launch.arguments.push_back(value.isDevice() ? IValue(Device(kCPU)) : map_tensors(value, for_the_kernel));
  }
  if (op.hasTag(Tag::nondeterministic_seeded)) {
    launch.generator = take_generator(launch.arguments, device);
    require_usable(*launch.generator, device);
  }
  Stack results = capturing && launches ? capturing->note(launch, written_by(op, launch.arguments)) : launch.run();
  aliases.follow_resizing();

  std::vector<Tensor> operands = tensors_in(given);
  auto for_the_caller = [&](const Tensor& result) {
    auto shares = [](const Tensor& tensor) { return [&](const Tensor& own) { return own.is_alias_of(tensor); }; };
    if (std::ranges::any_of(operands, shares(result))) return result;  // This is the target of a copy to the host.
    Tensor tensor = aliases.on_the_device(result, device);
    if (capturing && std::ranges::none_of(operands, shares(tensor))) capturing->own(tensor);
    return tensor;
  };
  for (const IValue& result : results) stack->push_back(map_tensors(result, for_the_caller));
}

// Off the fast path, PyTorch's generic kernel calls one operator for each tensor.
void foreach_kernel(const OperatorHandle& op, Stack* stack) {
  if (takes_the_fast_path(torch::jit::last(*stack, op.schema().arguments().size()))) return kernel(op, stack);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

// This changes which storage a tensor has, which no alias could do for it.
void set_storage(const OperatorHandle& op, Stack* stack) {
  Stack given = torch::jit::pop(*stack, op.schema().arguments().size());
  Tensor tensor = given[0].toTensor();
  TensorImpl* own = tensor.unsafeGetTensorImpl();
  if (given[1].isTensor()) {
    const Tensor& source = given[1].toTensor();
    own->set_storage_keep_dtype(source.storage());
    own->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
  } else {
    Storage storage = given[1].toStorage();
    bool has_a_form = given.size() > 2;
    int64_t entries = storage.nbytes() / tensor.itemsize();
    own->set_storage_keep_dtype(storage);
    own->set_storage_offset(has_a_form ? given[2].toInt() : 0);
    own->set_sizes_contiguous(has_a_form ? given[3].toIntVector() : std::vector{entries});
    if (has_a_form && !given[4].toListRef().empty()) {
      own->set_sizes_and_strides(given[3].toIntVector(), given[4].toIntVector());
    }
  }
  stack->push_back(tensor);
}

}  // namespace host_cuda
