// A 1x1 convolution as one matrix product, by the BLAS that PyTorch was built with.
#include <dlfcn.h>

using Gemm = void (*)(const char*, const char*, const int*, const int*, const int*, const T*, const T*, const int*,
                      const T*, const int*, const T*, T*, const int*);

static const Gemm gemm = [] {
  void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  return torch ? (Gemm)dlsym(torch, sizeof(T) == 4 ? "sgemm_" : "dgemm_") : nullptr;
}();

extern "C" Index is_usable() { return gemm != nullptr; }

// Whether a matrix is dense and row-major, or is the transpose of such a matrix.
struct Matrix {
  const T* entries;
  bool is_turned;
};

// BLAS is column-major, so it forms the product of the transposes.
static void product(int rows, int depth, int columns, Matrix a, Matrix b, T* result) {
  const T one = 1, zero = 0;
  const int a_line = a.is_turned ? rows : depth, b_line = b.is_turned ? depth : columns;
  gemm(b.is_turned ? "T" : "N", a.is_turned ? "T" : "N", &columns, &rows, &depth, &one, b.entries, &b_line, a.entries,
       &a_line, &zero, result, &columns);
}

static Index pixels(const Problem& p) { return p.images * p.small.size[0] * p.small.size[1]; }

static Index apply(const Problem& p, const T* image, const T* weight, T* result, bool is_to_small, char* memory) {
  const Index large = p.large.channels, small = p.small.channels;
  const bool is_turned = p.small_stride == 1 && p.large_stride == small;
  const bool is_dense = is_turned || (p.large_stride == 1 && p.small_stride == large);
  Arena arena{memory};
  T* copy = arena.take(is_dense ? 1 : large * small);
  if (!memory) return arena.used;
  for (Index i = 0; !is_dense && i < large * small; i++) copy[i] = weight[i / large * p.small_stride + i % large * p.large_stride];
  const Matrix factor{is_dense ? weight : copy, is_turned != is_to_small};
  product(pixels(p), is_to_small ? large : small, is_to_small ? small : large, {image, false}, factor, result);
  return 0;
}

EXPORT(to_small) { return apply(*problem, large, weight, small, true, memory); }
EXPORT(to_large) { return apply(*problem, small, weight, large, false, memory); }

// The result is row-major.
EXPORT(to_weight) {
  const Problem& p = *problem;
  if (memory) product(p.small.channels, pixels(p), p.large.channels, {small, true}, {large, false}, weight);
  return 1;
}
