// What PyTorch asks of a device besides kernels: a guard, an allocator, generators, and answers about its libraries.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>

namespace host_cuda {

using namespace at;

constexpr DeviceIndex DEVICES = 2;
thread_local DeviceIndex current_index = 0;

bool is_capturing_here();

Device current_device() { return Device(kCUDA, current_index); }

// Every kernel has ended by the time that it returns, so streams and events have nothing to do.
struct Guard : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return current_device(); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }

  Device exchangeDevice(Device device) const override {
    Device before = current_device();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  bool isStreamCapturing(const Stream&) const override { return is_capturing_here(); }
  bool queryEvent(void*) const override { return true; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};

struct DeviceAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    DataPtr memory = c10::GetCPUAllocator()->allocate(bytes);
    memory.unsafe_set_device(current_device());
    return memory;
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
} allocator;

// As on a GPU, the state is a seed and a count, which each draw raises.
struct CountingGenerator : c10::GeneratorImpl {
  uint64_t key = c10::detail::getNonDeterministicRandom();
  uint64_t offset = 0;

  explicit CountingGenerator(DeviceIndex index)
      : GeneratorImpl(Device(kCUDA, index < 0 ? current_index : index), DispatchKeySet(DispatchKey::CUDA)) {}

  static DeviceType device_type() { return kCUDA; }
  uint64_t current_seed() const override { return key; }
  uint64_t get_offset() const override { return offset; }
  void set_offset(uint64_t count) override { offset = count; }

  void set_current_seed(uint64_t seed) override {
    key = seed;
    offset = 0;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return key;
  }

  c10::intrusive_ptr<TensorImpl> get_state() const override {
    c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks);
    Tensor state = at::empty({16}, at::device(kCPU).dtype(kByte));
    auto* words = static_cast<uint64_t*>(state.data_ptr());
    words[0] = key;
    words[1] = offset;
    return state.getIntrusivePtr();
  }

  void set_state(const TensorImpl& state) override {
    TORCH_CHECK(state.is_cpu() && state.numel() == 16, "RNG state is wrong size");
    auto* words = static_cast<const uint64_t*>(state.data());
    key = words[0];
    offset = words[1];
  }

  GeneratorImpl* clone_impl() const override {
    auto* twin = new CountingGenerator(device().index());
    twin->key = key;
    twin->offset = offset;
    return twin;
  }
};

std::array<Generator, DEVICES> default_generators;

}  // namespace host_cuda

namespace at {

// PyTorch looks this class up by its name.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}

  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return host_cuda::default_generators[index < 0 ? host_cuda::current_index : index];
  }

  Generator getNewGenerator(DeviceIndex index) const override {
    return make_generator<host_cuda::CountingGenerator>(index);
  }

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return host_cuda::DEVICES; }
  int getNumGPUs() const override { return host_cuda::DEVICES; }
  DeviceIndex getCurrentDevice() const override { return host_cuda::current_index; }
  DeviceIndex current_device() const override { return host_cuda::current_index; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  bool hasCuDNN() const override { return true; }
  bool compiledWithCuDNN() const override { return true; }
  long versionCuDNN() const override { return 91000; }
  long versionRuntimeCuDNN() const override { return 91000; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
  bool supportsDilatedConvolutionWithCuDNN() const override { return true; }
  bool supportsDepthwiseConvolutionWithCuDNN() const override { return true; }
  bool supportsBFloat16ConvolutionWithCuDNNv8() const override { return true; }
  bool supportsBFloat16RNNWithCuDNN() const override { return true; }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
