// Winograd's minimal filtering, on channels-last images whose groups fill whole vectors. winograd.py has the algebra,
// and defines the matrices Large0, Weight0 and Small0 of the first axis, and those of the second.

#include <limits>

constexpr int Points = Large0::rows * Large1::rows, Down = Small0::columns, Across = Small1::columns;
constexpr Index MostTiles = 48;  // The spectra of a block of this many tiles stay in cache until their product.

template <typename Matrix>
struct Adjoint {
  static constexpr int rows = Matrix::columns, columns = Matrix::rows;
  static constexpr double entry(int row, int column) { return Matrix::entry(column, row); }
};

// store(First load Second^T). The matrices are constants, so their zeros and ones cost nothing.
template <typename First, typename Second, typename Load, typename Store>
static INLINE void transform(Load load, Store store) {
  Vector half[First::columns][Second::rows];
  UNROLLED for (int i = 0; i < First::columns; i++) {
    Vector line[Second::columns];
    UNROLLED for (int j = 0; j < Second::columns; j++) line[j] = load(i * Second::columns + j);
    UNROLLED for (int o = 0; o < Second::rows; o++) {
      Vector sum = -Vector{};  // Adding to minus zero changes nothing, so the compiler may drop the first sum.
      UNROLLED for (int j = 0; j < Second::columns; j++)
        if (Second::entry(o, j) != 0) sum += T(Second::entry(o, j)) * line[j];
      half[i][o] = sum;
    }
  }
  UNROLLED for (int j = 0; j < Second::rows; j++) {
    UNROLLED for (int o = 0; o < First::rows; o++) {
      Vector sum = -Vector{};
      UNROLLED for (int i = 0; i < First::columns; i++)
        if (First::entry(o, i) != 0) sum += T(First::entry(o, i)) * half[i][j];
      store(o * Second::rows + j, sum);
    }
  }
}

using Bits = decltype(Vector{} < Vector{});
constexpr T Infinity = std::numeric_limits<T>::infinity();

// Without their signs, floats are in the order of their bit patterns, and NaN comes last.
static INLINE Bits larger(Bits a, Bits b) { return a > b ? a : b; }

// The largest absolute value among the channels of each of these Lanes pixels. NaN counts as infinity.
static INLINE Vector magnitudes_at(const T* const* pixels, Index channels) {
  const Bits unsigned_part = ~(Bits)(-Vector{});
  Bits largest[Lanes] = {};
  for (Index c = 0; c < channels; c += Lanes)
    UNROLLED for (int i = 0; i < Lanes; i++) largest[i] = larger(largest[i], (Bits)load(pixels[i] + c) & unsigned_part);
  // Each round halves the number of vectors, and the number of lanes that one pixel takes up.
  constexpr auto places = std::make_integer_sequence<int, Lanes>{};
  UNROLLED for (int round = 1; round <= __builtin_ctz(Lanes); round++) {
    const int count = Lanes >> round;
    UNROLLED for (int i = 0; i < count; i++) {
      const Vector a = (Vector)largest[i], b = (Vector)largest[i + count];
      largest[i] = larger((Bits)zipped<0>(a, b, places), (Bits)zipped<1>(a, b, places));
    }
  }
  const Vector found = (Vector)largest[0], infinite = Vector{} + Infinity;
  return found < infinite ? found : infinite;
}

// The tiles of both images. A spectrum holds, for each point, the channels of each phase of the stride.
struct Tiling {
  const Problem& p;
  T* magnitudes[2] = {};  // The transforms note that of each pixel, for the small and for the large image.
  const Index rows = parts(p.small.size[0], Down), columns = parts(p.small.size[1], Across);
  const Index per_image = rows * columns, count = p.images * per_image, phases = p.stride[0] * p.stride[1];
  const Index depth = phases * p.large.channels, filters = p.small.channels;
  // The extra vector keeps the tiles from competing for the same sets of the cache.
  const Index large_size = Points * depth + Lanes, small_size = Points * filters + Lanes;
  const Index spare_size = std::max(p.large.channels, filters);
  const Index thread_size = MostTiles * (large_size + small_size) + 2 * spare_size;

  // The magnitudes of one image and one group, row by row.
  template <bool IsLarge>
  T* magnitudes_of(Index number, Index group) const {
    const Image& image = IsLarge ? p.large : p.small;
    return magnitudes[IsLarge] + (number * p.groups + group) * image.size[0] * image.size[1];
  }

  // Notes the magnitudes of a tile's pixels while they are in the cache. It does so for as many tiles of a row at once
  // as fill a few vectors, at the last of them. Tiles overlap, so each leaves the pixels that it shares to the next.
  template <bool IsLarge>
  void note_magnitudes(const T* images, Index number, Index group, Index top, Index left) const {
    constexpr Index Together = 32 / Across * Across;
    const bool ends_a_row = left + Across >= p.small.size[1], ends_a_column = top + Down >= p.small.size[0];
    if (!ends_a_row && (left + Across) % Together) return;
    const Image& image = IsLarge ? p.large : p.small;
    auto edge = [&](int axis, Index place) {
      return IsLarge ? std::clamp(place * p.stride[axis] - p.padding[axis], Index(0), image.size[axis]) : place;
    };
    const Index first_row = edge(0, top), last_row = ends_a_column ? image.size[0] : edge(0, top + Down);
    const Index first = edge(1, left / Together * Together), last = ends_a_row ? image.size[1] : edge(1, left + Across);
    for (Index y = first_row; y < last_row; y++)
      for (Index x = first; x < last; x += Lanes) {
        const T *pixels[Lanes], *corner = images + image.offset(number, group, y, x);
        UNROLLED for (Index i = 0; i < Lanes; i++) pixels[i] = corner + std::min(i, last - 1 - x) * image.stride[1];
        T* noted = magnitudes_of<IsLarge>(number, group) + y * image.size[1] + x;
        const Vector found = magnitudes_at(pixels, image.channels);
        x + Lanes <= last ? store(noted, found) : Leading(last - x).store(noted, found);
      }
  }

  // Transforms between an image and one tile's spectrum. `spare` holds zeros for padding, then room for cut entries.
  // `place` gives the first point of a phase's channel, and the others follow at this stride.
  template <bool IsLarge, bool ToImage, typename Place>
  void move(T* images, Index group, Index tile, Place place, Index stride, T* spare) const {
    using First = std::conditional_t<IsLarge, Large0, Small0>;
    using Second = std::conditional_t<IsLarge, Large1, Small1>;
    const Image image = IsLarge ? p.large : p.small;
    const Index number = tile / per_image, top = tile % per_image / columns * Down, left = tile % columns * Across;
    const Index down = IsLarge ? p.stride[0] : 1, across = IsLarge ? p.stride[1] : 1;
    for (Index phase = 0; phase < down * across; phase++) {
      const Index y = top * down + phase / across - IsLarge * p.padding[0];
      const Index x = left * across + phase % across - IsLarge * p.padding[1];
      T *corner = images + image.offset(number, group, y, x), *pixels[First::columns * Second::columns];
      UNROLLED for (int i = 0; i < First::columns; i++)
        UNROLLED for (int j = 0; j < Second::columns; j++)
          pixels[i * Second::columns + j] = image.has(y + i * down, x + j * across)
              ? corner + i * down * image.stride[0] + j * across * image.stride[1] : spare + ToImage * spare_size;
      for (Index c = 0; c < image.channels; c += Lanes) {
        T* spectrum = place(phase, c);
        if constexpr (ToImage)
          transform<Adjoint<First>, Adjoint<Second>>(
              [&](int point) { return load(spectrum + point * stride); },
              [&](int pixel, Vector value) { store(pixels[pixel] + c, IsLarge ? load(pixels[pixel] + c) + value : value); });
        else
          transform<First, Second>([&](int pixel) { return load(pixels[pixel] + c); },
                                   [&](int point, Vector value) { store(spectrum + point * stride, value); });
      }
    }
    if (!ToImage) note_magnitudes<IsLarge>(images, number, group, top, left);
  }

  // Does the same for a spectrum that is contiguous.
  template <bool IsLarge, bool ToImage>
  void move(T* images, Index group, Index tile, T* spectrum, T* spare) const {
    auto place = [=, channels = p.large.channels](Index phase, Index c) { return spectrum + phase * channels + c; };
    move<IsLarge, ToImage>(images, group, tile, place, IsLarge ? depth : filters, spare);
  }

  // This group's share of the image's rows under the tiles from `first` to `last`.
  template <bool IsLarge>
  Ahead ahead(const T* images, Index group, Index first, Index last, Index turns) const {
    const Image& image = IsLarge ? p.large : p.small;
    const int axis = rows > 1 ? 0 : 1;  // A 1-D signal has only one row.
    auto start = [&](Index tile) {
      const Index place = axis ? tile % per_image * Across : parts(tile % per_image, columns) * Down;
      return tile / per_image * image.image_stride + std::min(place * (IsLarge ? p.stride[axis] : 1), image.size[axis]) * image.stride[axis];
    };
    const Index begin = start(std::min(first, count)), size = start(std::min(last, count)) - begin;
    return {images + begin + share(size, group, p.groups), images + begin + share(size, group + 1, p.groups), turns};
  }

  // Each tap of a phase, as its index in the filter. It is -1 for a tap that the kernel's size leaves out.
  std::array<Index, Weight0::columns * Weight1::columns> taps_of(Index phase) const {
    std::array<Index, Weight0::columns * Weight1::columns> taps;
    for (Index tap = 0; tap < Index(taps.size()); tap++) {
      const Index i = tap / Weight1::columns * p.stride[0] + phase / p.stride[1];
      const Index j = tap % Weight1::columns * p.stride[1] + phase % p.stride[1];
      taps[tap] = i < p.kernel[0] && j < p.kernel[1] ? i * p.kernel[1] + j : -1;
    }
    return taps;
  }
};

// The widest panel that divides these columns.
static int whole_panel(Index columns) {
  const int width = panel_width(columns);
  return columns % (width * Lanes) ? 1 : width;
}
