// What the kernels share. T, the element type, is defined in front of this file.
// The compiler's flags turn fused multiply-adds off, so that generated loops round as PyTorch does. Products need them.
#ifdef __clang__
#pragma clang fp contract(fast)
#else
#pragma GCC optimize("fp-contract=fast")
#endif
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <type_traits>
#include <utility>

#define UNROLLED _Pragma("GCC unroll 16")
#define INLINE inline __attribute__((always_inline))
using Index = int64_t;

// Without OpenMP the pragmas are ignored, and one thread does all the work. Apple's clang comes without its header.
#ifdef _OPENMP
extern "C" int omp_get_thread_num() noexcept;
#else
static int omp_get_thread_num() { return 0; }
#endif

// A vector wider than the registers is taken apart through memory, at several times the cost.
#if defined(__AVX512F__)
constexpr int VectorBytes = 64, Widest = 4;
#elif defined(__AVX__)
constexpr int VectorBytes = 32, Widest = 2;
#else
constexpr int VectorBytes = 16, Widest = 2;
#endif
typedef T Vector __attribute__((vector_size(VectorBytes)));
constexpr Index Lanes = VectorBytes / sizeof(T);

// A tensor's memory is aligned to its entries only. Vectors are therefore copied from and to it, and never referred
// to where they lie: clang takes any reference to a vector to be aligned, and the process then crashes.
static INLINE Vector load(const T* place) {
  Vector value;
  std::memcpy(&value, place, sizeof value);
  return value;
}
static INLINE void store(T* place, Vector value) { std::memcpy(place, &value, sizeof value); }
static INLINE void add_to(T* place, Vector value) { store(place, load(place) + value); }

static INLINE Index parts(Index size, Index part) { return (size + part - 1) / part; }
static INLINE Index share(Index size, Index number, Index count) { return size * number / count; }

static void count_up(Index* table, Index count, Index step) {
  for (Index i = 0; i < count; i++) table[i] = i * step;
}

// The first lanes of a vector, for the end of a row. The memory beyond them is not touched, and loads as zeros.
struct Leading {
  const Index count;

  explicit Leading(Index wanted) : count(std::clamp(wanted, Index(0), Lanes)) {}
  // These are the builtins behind <immintrin.h>. Reading that header would take a third of a kernel's time to build.
  typedef float Floats __attribute__((vector_size(VectorBytes)));
  typedef int Mask __attribute__((vector_size(VectorBytes)));
#if defined(__AVX512F__)
  const uint16_t mask = (1 << count * sizeof(T) / 4) - 1;
  INLINE Vector load(const T* place) const { return (Vector)__builtin_ia32_loadups512_mask((const float*)place, Floats{}, mask); }
  INLINE void store(T* place, Vector value) const { __builtin_ia32_storeups512_mask((float*)place, (Floats)value, mask); }
#elif defined(__AVX2__)
  const Mask mask = Mask{0, 1, 2, 3, 4, 5, 6, 7} < int(count * sizeof(T) / 4);
  INLINE Vector load(const T* place) const { return (Vector)__builtin_ia32_maskloadps256((const Floats*)place, mask); }
  // Before Zen 4, AMD's processors take some twenty cycles for a masked store. So the usual lengths do without.
  INLINE void store(T* place, Vector value) const {
    if (count == Lanes) ::store(place, value);
    else if (count == Lanes / 2) std::memcpy(place, &value, VectorBytes / 2);
    else if (count == 1) *place = value[0];
    else __builtin_ia32_maskstoreps256((Floats*)place, mask, (Floats)value);
  }
#else
  INLINE Vector load(const T* place) const {
    Vector value = {};
    UNROLLED for (int lane = 0; lane < Lanes; lane++) value[lane] = lane < count ? place[lane] : 0;
    return value;
  }
  INLINE void store(T* place, Vector value) const {
    for (int lane = 0; lane < count; lane++) place[lane] = value[lane];
  }
#endif
};

// Copies the given number of contiguous entries, and then writes zeros up to `size`.
static INLINE void copy_padded(T* to, const T* from, Index count, Index size) {
  Index i = 0;
  for (; i + Lanes <= count; i += Lanes) store(to + i, load(from + i));
  for (; i < size; i += Lanes) Leading(size - i).store(to + i, Leading(count - i).load(from + i));
}

// Interleaves the entries of one half of each vector.
template <int Half, int... Place>
static INLINE Vector zipped(Vector a, Vector b, std::integer_sequence<int, Place...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (Place % 2 * Lanes + Half * Lanes / 2 + Place / 2)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(Place % 2 * Lanes + Half * Lanes / 2 + Place / 2)...});
#endif
}

// Transposes a square of Lanes x Lanes entries.
static INLINE void transpose(const T* from, Index from_stride, T* to, Index to_stride) {
  constexpr auto places = std::make_integer_sequence<int, Lanes>{};
  Vector rows[Lanes], next[Lanes];
  UNROLLED for (int i = 0; i < Lanes; i++) rows[i] = load(from + i * from_stride);
  UNROLLED for (int round = 0; round < __builtin_ctz(Lanes); round++) {
    UNROLLED for (int i = 0; i < Lanes / 2; i++) {
      next[2 * i] = zipped<0>(rows[i], rows[i + Lanes / 2], places);
      next[2 * i + 1] = zipped<1>(rows[i], rows[i + Lanes / 2], places);
    }
    UNROLLED for (int i = 0; i < Lanes; i++) rows[i] = next[i];
  }
  UNROLLED for (int i = 0; i < Lanes; i++) store(to + i * to_stride, rows[i]);
}

// Fetches stretches of memory into the cache bit by bit, while the products keep the processor busy.
struct Ahead {
  const char *next = nullptr, *end = nullptr;
  Index step = 0, length = 0, stride = 0, later = 0;  // `later` counts the stretches that follow. The rest are bytes.

  Ahead() = default;
  Ahead(const T* first, const T* last, Index turns, Index count = 1, Index apart = 0)
      : next((const char*)first), end((const char*)last), step(parts((end - next) * count, std::max(turns, Index(1)))),
        length(end - next), stride(apart * sizeof(T)), later(count - 1) {}
  INLINE void fetch() {
    for (Index fetched = 0; fetched < step && next < end; fetched += 64) {
      __builtin_prefetch(next, 0, 2);
      if ((next += 64) >= end && later > 0) end += stride, next = end - length, later--;
    }
  }
};

struct Image {
  Index channels, size[2];  // `channels` counts those of one group.
  Index image_stride, channel_stride, stride[2];

  INLINE bool has(Index y, Index x) const { return 0 <= y && y < size[0] && 0 <= x && x < size[1]; }
  bool is_dense() const { return (channel_stride == 1 || channels == 1) && stride[1] == channels; }
  bool has_even_pixels() const {
    return (channel_stride == 1 || channels == 1) && stride[0] == size[1] * stride[1] && image_stride == size[0] * stride[0];
  }
  INLINE Index offset(Index image, Index group, Index y, Index x) const {
    return image * image_stride + group * channels * channel_stride + y * stride[0] + x * stride[1];
  }
};

// The form <conv(large, weight), small>. Each kernel computes its derivative in one of the three.
struct Problem {
  Index images, groups, threads;
  Image large, small;
  Index kernel[2], stride[2], padding[2], dilation[2];
  Index group_stride, small_stride, large_stride, tap_stride[2];  // These are the weight's strides.

  // At stride 1, the two images can exchange their roles if the kernel is flipped.
  Problem mirrored(T*& weight) const {
    Problem twin = *this;
    std::swap(twin.large, twin.small);
    std::swap(twin.large_stride, twin.small_stride);
    for (int axis = 0; axis < 2; axis++) {
      weight += (kernel[axis] - 1) * tap_stride[axis];
      twin.tap_stride[axis] = -tap_stride[axis];
      twin.padding[axis] = (kernel[axis] - 1) * dilation[axis] - padding[axis];
    }
    return twin;
  }
  bool has_unit_stride() const { return stride[0] == 1 && stride[1] == 1; }
};

// The caller owns all scratch memory. Given none, a kernel only says how much it needs.
struct Arena {
  char* memory;
  Index used = 0;

  template <typename Element = T>
  Element* take(Index count) {
    const Index start = used;
    used += parts(count * sizeof(Element), 64) * 64;
    return memory ? (Element*)(memory + start) : nullptr;
  }
};

// The number of vectors in one panel of a matrix with this many columns.
static int panel_width(Index columns) {
  const Index vectors = parts(columns, Lanes);
  if (vectors % Widest == 0 || vectors > 4 * Widest) return Widest;
  return vectors % 3 == 0 && (Widest > 2 || vectors % 2) ? 3 : vectors % 2 == 0 ? 2 : 1;
}

// Memory that the next product will need. This one fetches it into the cache as it goes.
struct Stretch {
  const T* first = nullptr;
  Index size = 0;
};

template <int Rows, int Width, typename Emit>
static INLINE void multiply_tile(
    const T* a, const Index* rows, Index first, const Index* steps, Index depth, const T* b, Index b_stride, Emit emit,
    const char*& soon, Index pace) {
  const T* starts[Rows];
  Vector sums[Rows][Width];
  UNROLLED for (int row = 0; row < Rows; row++) {
    starts[row] = a + rows[first + row];
    UNROLLED for (int v = 0; v < Width; v++) sums[row][v] = Vector{};
  }
  for (const Index* step = steps; step != steps + depth; step++, b += b_stride) {
    __builtin_prefetch(soon += pace, 0, 2);
    Vector right[Width];
    UNROLLED for (int v = 0; v < Width; v++) right[v] = load(b + v * Lanes);
    UNROLLED for (int row = 0; row < Rows; row++) {
      const T left = starts[row][*step];
      UNROLLED for (int v = 0; v < Width; v++) sums[row][v] += left * right[v];
    }
  }
  UNROLLED for (int row = 0; row < Rows; row++)
    UNROLLED for (int v = 0; v < Width; v++) emit(first + row, v * Lanes, sums[row][v]);
}

// The number of partial sums that fit in the registers.
constexpr int tile_rows(int width) { return width == 1 || (width == 2 && Widest > 2) ? 8 : width == 3 && Widest == 2 ? 4 : 6; }

template <int Width, typename Emit>
static __attribute__((noinline)) void multiply_panel(
    const T* a, const Index* rows, Index count, const Index* steps, Index depth, const T* b, Index b_stride, Emit emit,
    Stretch next = {}) {
  constexpr int Rows = tile_rows(Width);
  const char* soon = (const char*)(next.first ? next.first : b);
  const Index pace = std::min(Index(64), parts(next.size * sizeof(T), std::max(parts(count, Rows) * depth, Index(1))));
  Index row = 0;
  for (; row + Rows <= count; row += Rows, emit.between_tiles()) multiply_tile<Rows, Width>(a, rows, row, steps, depth, b, b_stride, emit, soon, pace);
  if (Rows > 4 && row + 4 <= count) multiply_tile<4, Width>(a, rows, row, steps, depth, b, b_stride, emit, soon, pace), row += 4;
  if (row + 2 <= count) multiply_tile<2, Width>(a, rows, row, steps, depth, b, b_stride, emit, soon, pace), row += 2;
  if (row < count) multiply_tile<1, Width>(a, rows, row, steps, depth, b, b_stride, emit, soon, pace);
}

// A product with one panel, whose left factor has the entries a[rows[i] + steps[k]]: patches are read where they lie.
// `emit` gets each vector of the result, with its row and column.
template <typename... Arguments>
static INLINE void multiply(int width, Arguments... arguments) {
  if (width == 1) multiply_panel<1>(arguments...);
  else if (width == 2) multiply_panel<2>(arguments...);
  else if (width == 3) multiply_panel<3>(arguments...);
  else multiply_panel<Widest>(arguments...);
}

struct Write {
  T* result;
  Index stride;
  bool adds;
  Ahead* pair = nullptr;

  INLINE void between_tiles() const {
    if (pair) pair[0].fetch(), pair[1].fetch();
  }
  INLINE void operator()(Index row, Index column, Vector sum) const {
    T* place = result + row * stride + column;
    store(place, adds ? load(place) + sum : sum);
  }
};

// Threads divide a weight gradient by groups if they can. Otherwise each sums some samples into its own copy.
static Index copies_for(const Problem& p, Index samples, Index least_samples, Index entries) {
  const Index affordable = (Index(64) << 20) / (entries * sizeof(T));
  return p.groups % p.threads == 0 ? 1 : std::clamp(std::min(samples / least_samples, affordable), Index(1), p.threads);
}

#define EXPORT(name) \
  extern "C" Index name(const Problem* problem, T* large, T* small, T* weight, char* memory)

extern "C" Index lanes() { return Lanes; }
