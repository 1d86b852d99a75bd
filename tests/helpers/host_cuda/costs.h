// How many launches an operator takes on a GPU, and whether the host waits for it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/ForeachUtils.h>

#include <set>

#include "device.h"

namespace host_cuda {

using c10::IValue;
using c10::OperatorHandle;
using Arguments = ArrayRef<IValue>;

std::string name_of(const OperatorHandle& op) { return op.schema().name().substr(strlen("aten::")); }

std::vector<Tensor> tensors_in(Arguments values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
    if (value.isList()) std::ranges::copy(tensors_in(value.toListRef()), std::back_inserter(found));
  }
  return found;
}

bool takes_indices(const std::string& name) { return name == "index" || name == "_index_put_impl_"; }

bool is_mask(const Tensor& index) { return index.scalar_type() == kBool || index.scalar_type() == kByte; }

// Whether a foreach operator can treat all its tensors in one kernel.
bool takes_the_fast_path(Arguments arguments) {
  std::vector<std::vector<Tensor>> lists;
  for (const IValue& value : arguments) {
    if (value.isTensorList()) lists.push_back(value.toTensorVector());
  }
  std::vector<TensorList> views(lists.begin(), lists.end());
  return lists[0][0].is_cuda() && at::native::check_fast_path_restrictions(views);
}

int launches_of(const OperatorHandle& op, Arguments arguments) {
  static const std::set<std::string> FREE = {"empty", "empty_strided", "resize_", "set_", "is_set_to"};
  std::string name = name_of(op);
  bool is_view = std::ranges::any_of(op.schema().returns(), [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  });
  if (is_view || FREE.contains(name)) return 0;
  if (name == "_convolution") return 1 + !tensors_in(arguments[2]).empty();  // The bias is added apart.
  if (name == "convolution_backward") return std::ranges::count(arguments[10].toBoolList().vec(), true);
  if (name.starts_with("_foreach_") || name.starts_with("_fused_")) {
    // A kernel's arguments have room for this many tensors of each list, by the number of lists.
    constexpr int MOST[] = {110, 64, 48, 36, 30, 30};
    int lists = std::ranges::count_if(arguments, &IValue::isTensorList);
    return (arguments[0].toListRef().size() - 1) / MOST[lists - 1] + 1;
  }
  return 1;
}

// A blocking copy to or from the host, which a capture refuses even if it does not block.
bool is_transfer(const std::string& name, Arguments arguments) {
  return name == "copy_" && arguments[0].toTensor().is_cpu() != arguments[1].toTensor().is_cpu();
}

bool waits(const OperatorHandle& op, Arguments arguments) {
  static const std::set<std::string> CHECKING = {"_linalg_svd", "_linalg_eigh", "linalg_eig", "_ctc_loss"};
  std::string name = name_of(op);
  if (is_transfer(name, arguments)) return !arguments[2].toBool();
  if (takes_indices(name)) {
    std::vector<Tensor> indices = tensors_in(arguments[1]);
    // Assigning a number under one mask is a masked_fill_.
    if (name != "index" && arguments[2].toTensor().is_cpu() && indices.size() == 1 && is_mask(indices[0])) {
      return indices[0].is_cpu();
    }
    bool brings_a_value = name != "index" && arguments[2].toTensor().is_cpu();
    return brings_a_value || std::ranges::any_of(indices, [](const Tensor& t) { return t.is_cpu() || is_mask(t); });
  }
  if (name == "repeat_interleave") return arguments.back().isNone();
  return op.hasTag(Tag::data_dependent_output) || op.hasTag(Tag::dynamic_output_shape) || CHECKING.contains(name);
}

}  // namespace host_cuda
