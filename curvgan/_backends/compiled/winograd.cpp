// The tile transforms of winograd.py, on dense images whose channel count is a multiple of 16.
#pragma GCC optimize("fp-contract=fast")  // PyTorch's flags turn fused multiply-adds off
#include <cstdint>
#include <cstring>

// A vector wider than the registers is taken apart through memory, at several times the cost.
#if defined(__AVX512F__)
constexpr int VectorBytes = 64;
#elif defined(__AVX__)
constexpr int VectorBytes = 32;
#else
constexpr int VectorBytes = 16;
#endif

struct Tiling {
  int64_t images, height, width, channels;
  int64_t row_stride, column_stride, channel_stride;
  int64_t rows, columns;  // of tiles in one image
  int64_t step, phases, pad;
  int64_t point_stride, tile_stride;  // in the transformed array
  int64_t points, taps;               // the matrix's rows and columns
  int64_t adjoint, is_double, threads;
};

// Forward: spectrum = M d M^T for each tile d of each phase. Adjoint: the image is the sum of M^T spectrum M.
template <typename T, int Points, int Taps, bool Adjoint>
static void transform(const Tiling& t, const double* entries, T* images, T* spectra) {
  typedef T Lanes __attribute__((vector_size(VectorBytes), aligned(sizeof(T)), may_alias));
  constexpr int Width = sizeof(Lanes) / sizeof(T);
  constexpr int In = Adjoint ? Points : Taps, Out = Adjoint ? Taps : Points;
  T m[Out][In];
  for (int o = 0; o < Out; o++)
    for (int i = 0; i < In; i++) m[o][i] = Adjoint ? entries[i * Taps + o] : entries[o * Taps + i];
  const int64_t size = t.height * t.width * t.channels;

#pragma omp parallel for num_threads(t.threads)
  for (int64_t number = 0; number < t.images; number++) {
    T* image = images + number * size;
    if (Adjoint) std::memset(image, 0, size * sizeof(T));
    for (int64_t tile = 0; tile < t.rows * t.columns; tile++) {
      for (int64_t phase = 0; phase < t.phases * t.phases; phase++) {
        T* spectrum = spectra + (number * t.rows * t.columns + tile) * t.tile_stride + phase * t.channels;
        T* pixels[Taps][Taps];  // null in the padding
        for (int i = 0; i < Taps; i++) {
          for (int j = 0; j < Taps; j++) {
            const int64_t y = (tile / t.columns * t.step + i) * t.phases + phase / t.phases - t.pad;
            const int64_t x = (tile % t.columns * t.step + j) * t.phases + phase % t.phases - t.pad;
            const bool inside = 0 <= y && y < t.height && 0 <= x && x < t.width;
            pixels[i][j] = inside ? image + y * t.row_stride + x * t.column_stride : nullptr;
          }
        }
        for (int64_t c = 0; c < t.channels; c += Width) {
          Lanes half[In][Out] = {};
#pragma GCC unroll 6
          for (int i = 0; i < In; i++) {
#pragma GCC unroll 6
            for (int j = 0; j < In; j++) {
              Lanes value = {};
              if constexpr (Adjoint) value = *(Lanes*)(spectrum + (i * Points + j) * t.point_stride + c);
              else if (pixels[i][j] && t.channel_stride == 1) value = *(Lanes*)(pixels[i][j] + c);
              else if (pixels[i][j])
                for (int l = 0; l < Width; l++) value[l] = pixels[i][j][(c + l) * t.channel_stride];
#pragma GCC unroll 6
              for (int o = 0; o < Out; o++) half[i][o] += m[o][j] * value;
            }
          }
#pragma GCC unroll 6
          for (int i = 0; i < Out; i++) {
#pragma GCC unroll 6
            for (int j = 0; j < Out; j++) {
              Lanes value = {};
#pragma GCC unroll 6
              for (int k = 0; k < In; k++) value += m[i][k] * half[k][j];
              if constexpr (!Adjoint) *(Lanes*)(spectrum + (i * Points + j) * t.point_stride + c) = value;
              else if (pixels[i][j] && t.channel_stride == 1) *(Lanes*)(pixels[i][j] + c) += value;
              else if (pixels[i][j])
                for (int l = 0; l < Width; l++) pixels[i][j][(c + l) * t.channel_stride] += value[l];
            }
          }
        }
      }
    }
  }
}

template <typename T, int Points, int Taps>
static bool if_fitting(const Tiling& t, const double* matrix, void* images, void* spectra) {
  if (t.points != Points || t.taps != Taps || t.is_double != (sizeof(T) == sizeof(double))) return false;
  (t.adjoint ? transform<T, Points, Taps, true> : transform<T, Points, Taps, false>)(t, matrix, (T*)images, (T*)spectra);
  return true;
}

template <typename T>
static bool for_any_shape(const Tiling& t, const double* matrix, void* images, void* spectra) {
  return if_fitting<T, 3, 2>(t, matrix, images, spectra) || if_fitting<T, 3, 3>(t, matrix, images, spectra) ||
         if_fitting<T, 5, 2>(t, matrix, images, spectra) || if_fitting<T, 5, 4>(t, matrix, images, spectra) ||
         if_fitting<T, 5, 5>(t, matrix, images, spectra) || if_fitting<T, 6, 3>(t, matrix, images, spectra) ||
         if_fitting<T, 6, 4>(t, matrix, images, spectra) || if_fitting<T, 6, 6>(t, matrix, images, spectra);
}

// Returns whether there is a transform of this size.
extern "C" int transform_tiles(const Tiling* tiling, const double* matrix, void* images, void* spectra) {
  return for_any_shape<float>(*tiling, matrix, images, spectra) || for_any_shape<double>(*tiling, matrix, images, spectra);
}
