// What clang's OpenMP code calls, on top of GNU's runtime, which PyTorch has loaded. LLVM's own runtime would start a
// second set of threads. Each set spins while the other works, and a step then takes more than twice as long.
// It covers the directives that our code has. With any other, the library does not load.
#include <cstdarg>
#include <cstdint>
#include <cstdlib>
#include <utility>

extern "C" {
void GOMP_parallel(void (*work)(void*), void* data, unsigned threads, unsigned flags);
void GOMP_barrier();
int omp_get_thread_num();
int omp_get_num_threads();
}

namespace {

constexpr int FewCaptures = 16, MostCaptures = 1024;
thread_local unsigned wanted_threads = 0;  // This applies to the next region. Zero lets the runtime choose.

// The body of a parallel region takes two ids of its thread, and then a word for each variable that it uses.
struct Region {
  void* body;
  void* captures[MostCaptures];
};

template <int>
using Word = void*;

// A function ignores the arguments beyond its own.
template <int... Place>
void run(void* data, std::integer_sequence<int, Place...>) {
  const Region& region = *(Region*)data;
  int32_t thread = omp_get_thread_num();
  ((void (*)(int32_t*, int32_t*, Word<Place>...))region.body)(&thread, &thread, region.captures[Place]...);
}

template <int Count>
void run(void* data) {
  run(data, std::make_integer_sequence<int, Count>{});
}

// Narrows a loop from `first` to `last`, with both included, to this thread's share.
template <typename Integer>
void take_share(int32_t* has_the_last, Integer* first, Integer* last) {
  const uint64_t count = uint64_t(*last - *first) + 1, thread = omp_get_thread_num(), threads = omp_get_num_threads();
  const uint64_t start = count * thread / threads, end = count * (thread + 1) / threads;
  *has_the_last = end == count && start < end;
  if (start == end) {
    *first = *last + 1;
  } else {
    *last = *first + end - 1;
    *first += start;
  }
}

}  // namespace

#pragma GCC visibility push(hidden)
extern "C" {

int32_t __kmpc_global_thread_num(void*) { return omp_get_thread_num(); }
void __kmpc_push_num_threads(void*, int32_t, int32_t threads) { wanted_threads = threads; }

void __kmpc_fork_call(void*, int32_t count, void* body, ...) {
  if (count > MostCaptures) std::abort();
  Region region;
  region.body = body;
  const bool are_few = count <= FewCaptures;
  va_list captures;
  va_start(captures, body);
  for (int i = 0; i < (are_few ? FewCaptures : MostCaptures); i++) region.captures[i] = i < count ? va_arg(captures, void*) : nullptr;
  va_end(captures);
  void (*work)(void*) = run<MostCaptures>;
  if (are_few) work = run<FewCaptures>;
  GOMP_parallel(work, &region, std::exchange(wanted_threads, 0), 0);
}

#define SHARING(suffix, Integer)                                                                                         \
  void __kmpc_for_static_init_##suffix(void*, int32_t, int32_t, int32_t* has_the_last, Integer* first, Integer* last) { \
    take_share(has_the_last, first, last);                                                                               \
  }
SHARING(4, int32_t)
SHARING(4u, uint32_t)
SHARING(8, int64_t)
SHARING(8u, uint64_t)
void __kmpc_for_static_fini(void*, int32_t) {}

void __kmpc_barrier(void*, int32_t) { GOMP_barrier(); }
int32_t __kmpc_single(void*, int32_t) { return omp_get_thread_num() == 0; }
void __kmpc_end_single(void*, int32_t) {}

// This answer lets each thread add its part of a reduction atomically.
int32_t __kmpc_reduce_nowait() { return 2; }
void __kmpc_end_reduce_nowait() {}
}
#pragma GCC visibility pop
