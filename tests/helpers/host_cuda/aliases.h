// Shows the device's tensors to the CPU's kernels as their own, and hands those kernels' results back.
#pragma once

#include "costs.h"

namespace host_cuda {

DataPtr borrowed(const Storage& owner, Device device) {
  auto release = [](void* held) { delete static_cast<Storage*>(held); };
  return DataPtr(const_cast<void*>(owner.data()), new Storage(owner), release, device);
}

Storage relabelled(const Storage& storage, Device device) {
  Allocator* source = device.is_cuda() ? &allocator : c10::GetCPUAllocator();
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), borrowed(storage, device), source, true);
}

// Returns a tensor with the same form as `like`, in another storage.
Tensor alias_in(Storage storage, const Tensor& like) {
  DispatchKeySet keys(storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  if (like._is_zerotensor()) keys = keys.add(DispatchKey::ZeroTensor);
  Tensor alias = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, like.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  alias._set_conj(like.is_conj());
  alias._set_neg(like.is_neg());
  return alias;
}

template <class Function>
IValue map_tensors(const IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& entry : value.toListRef()) mapped.push_back(map_tensors(entry, function));
  return mapped;
}

// The host's aliases of one call's tensors.
class Aliases {
 public:
  Tensor on_the_host(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    for (const Pair& pair : pairs_) {
      if (pair.original.is_same(tensor)) return pair.alias;
    }
    pairs_.push_back({tensor, alias_in(relabelled(tensor.storage(), Device(kCPU)), tensor), tensor.storage().data()});
    return pairs_.back().alias;
  }

  // A kernel may resize an operand, as it does an empty `out`.
  void follow_resizing() const {
    for (const auto& [original, alias, address] : pairs_) {
      if (alias.storage().data() != address) {
        original.storage().set_data_ptr_noswap(borrowed(alias.storage(), original.device()));
        original.storage().set_nbytes(alias.storage().nbytes());
      }
      if (original.sizes() != alias.sizes() || original.strides() != alias.strides()) {
        original.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
      }
    }
  }

  Tensor on_the_device(const Tensor& result, Device device) const {
    for (const Pair& pair : pairs_) {
      if (pair.alias.is_same(result)) return pair.original;
    }
    for (const Pair& pair : pairs_) {
      if (pair.alias.is_alias_of(result)) return alias_in(pair.original.storage(), result);
    }
    return alias_in(relabelled(result.storage(), device), result);
  }

 private:
  struct Pair {
    Tensor original;
    Tensor alias;
    const void* address;
  };

  std::vector<Pair> pairs_;
};

}  // namespace host_cuda
