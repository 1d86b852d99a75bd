// The functions that Python calls through ctypes.

#include <torch/library.h>

#include "kernels.h"
#include "recurrent.h"

using namespace host_cuda;

namespace {

// The text stays valid until the thread's next call.
const char* for_python(std::string text) {
  thread_local std::string kept;
  kept = std::move(text);
  return kept.c_str();
}

void register_kernels() {
  using torch::CppFunction;
  // These have one kernel for all devices, which would call into the CUDA build.
  const std::set<std::string> GENERIC = {"copy_", "_convolution", "convolution_backward"};
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  for (const c10::OperatorName& full : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(full);
    if (!op || !full.name.starts_with("aten::") || op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    std::string name = name_of(*op);
    std::string overload = c10::toString(full);
    bool has_a_cpu_kernel = op->hasKernelForDispatchKey(DispatchKey::CPU);
    if (name == "set_" && full.overload_name.starts_with("source_") && has_a_cpu_kernel) {
      library->impl(overload.c_str(), CppFunction::makeFromBoxedFunction<&set_storage>());
    } else if (name.starts_with("_foreach_") && op->schema().arguments()[0].type()->kind() == c10::TypeKind::ListType) {
      library->impl(overload.c_str(), CppFunction::makeFromBoxedFunction<&foreach_kernel>());
    } else if (has_a_cpu_kernel || (GENERIC.contains(name) && full.overload_name.empty())) {
      library->impl(overload.c_str(), CppFunction::makeFromBoxedFunction<&kernel>());
    }
  }
}

}  // namespace

extern "C" {

void install() {
  c10::impl::device_guard_impl_registry[static_cast<size_t>(kCUDA)] = new Guard;
  c10::SetAllocator(kCUDA, &host_cuda::allocator, 1);
  register_kernels();
  serve_recurrent_layers();
}

void make_default(c10::GeneratorImpl* generator) {
  auto held = c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator);
  default_generators[generator->device().index()] = Generator(held);
}

// A negative index only asks.
int exchange_device(int index) { return Guard().exchangeDevice(Device(kCUDA, std::max(index, -1))).index(); }

void set_tf32(int mode) { tf32 = static_cast<Tf32>(mode); }

void start_log() { event_log.lines = ""; }

void add_to_log(const char* kind, const char* name) { event_log.add(kind, name, 1); }

const char* take_log() { return for_python(*std::exchange(event_log.lines, std::nullopt)); }

int is_capturing() { return is_capturing_here(); }

Graph* begin_capture() {
  is_generator_capturing = true;
  return capturing = new Graph;
}

void void_capture() { capturing->is_void = true; }

// Returns whether the capture was sound.
int end_capture() {
  Graph* graph = std::exchange(capturing, nullptr);
  graph->end();
  is_generator_capturing = graph->is_void;
  return !graph->is_void;
}

// Returns the message of an error, or null.
const char* replay(const Graph* graph) {
  try {
    graph->replay();
    return nullptr;
  } catch (const c10::Error& error) {
    return for_python(error.what_without_backtrace());
  }
}

void scramble(const Graph* graph) { graph->scramble(); }

const char* operators_of(const Graph* graph) { return for_python(graph->operators()); }

void destroy(Graph* graph) { delete graph; }
}
