// Winograd's minimal filtering, on channels-last images whose groups fill whole vectors. winograd.py has the algebra,
// and defines the matrices Large0, Weight0 and Small0 of the first axis, and those of the second.

constexpr int Points = Large0::rows * Large1::rows, Down = Small0::columns, Across = Small1::columns;
constexpr Index MostTiles = 48;  // in one block, whose spectra stay in cache from the transform to the product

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
      Vector sum = -Vector{};  // adding to minus zero changes nothing, so the compiler may drop it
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

// The tiles of both images. A spectrum holds, for each point, the channels of each phase of the stride.
struct Tiling {
  const Problem& p;
  const Index rows = parts(p.small.size[0], Down), columns = parts(p.small.size[1], Across);
  const Index per_image = rows * columns, count = p.images * per_image, phases = p.stride[0] * p.stride[1];
  const Index depth = phases * p.large.channels, filters = p.small.channels;
  // One vector more, or the tiles would compete for the same sets of the cache.
  const Index large_size = Points * depth + Lanes, small_size = Points * filters + Lanes;
  const Index spare_size = std::max(p.large.channels, filters);
  const Index thread_size = MostTiles * (large_size + small_size) + 2 * spare_size;

  // Between an image and the spectrum of one tile. `spare` holds zeros for the padding, and then room for what is cut.
  template <bool IsLarge, bool ToImage>
  void move(T* images, Index group, Index tile, T* spectrum, T* spare) const {
    using First = std::conditional_t<IsLarge, Large0, Small0>;
    using Second = std::conditional_t<IsLarge, Large1, Small1>;
    const Image image = IsLarge ? p.large : p.small;
    const Index number = tile / per_image, top = tile % per_image / columns * Down, left = tile % columns * Across;
    const Index stride = IsLarge ? depth : filters, down = IsLarge ? p.stride[0] : 1, across = IsLarge ? p.stride[1] : 1;
    for (Index phase = 0; phase < down * across; phase++, spectrum += image.channels) {
      const Index y = top * down + phase / across - IsLarge * p.padding[0];
      const Index x = left * across + phase % across - IsLarge * p.padding[1];
      T *corner = images + image.offset(number, group, y, x), *pixels[First::columns * Second::columns];
      UNROLLED for (int i = 0; i < First::columns; i++)
        UNROLLED for (int j = 0; j < Second::columns; j++)
          pixels[i * Second::columns + j] = image.has(y + i * down, x + j * across)
              ? corner + i * down * image.stride[0] + j * across * image.stride[1] : spare + ToImage * spare_size;
      for (Index c = 0; c < image.channels; c += Lanes) {
        if constexpr (ToImage)
          transform<Adjoint<First>, Adjoint<Second>>(
              [&](int point) { return at(spectrum + point * stride + c); },
              [&](int pixel, Vector value) { at(pixels[pixel] + c) = IsLarge ? at(pixels[pixel] + c) + value : value; });
        else
          transform<First, Second>([&](int pixel) { return at(pixels[pixel] + c); },
                                   [&](int point, Vector value) { at(spectrum + point * stride + c) = value; });
      }
    }
  }

  // This group's share of the image's rows under the tiles from `first` to `last`.
  template <bool IsLarge>
  Ahead ahead(const T* images, Index group, Index first, Index last, Index turns) const {
    const Image& image = IsLarge ? p.large : p.small;
    const int axis = rows > 1 ? 0 : 1;  // a signal has one row
    auto start = [&](Index tile) {
      const Index place = axis ? tile % per_image * Across : parts(tile % per_image, columns) * Down;
      return tile / per_image * image.image_stride + std::min(place * (IsLarge ? p.stride[axis] : 1), image.size[axis]) * image.stride[axis];
    };
    const Index begin = start(std::min(first, count)), size = start(std::min(last, count)) - begin;
    return {images + begin + share(size, group, p.groups), images + begin + share(size, group + 1, p.groups), turns};
  }

  // Each tap of a phase, as a place among a filter's taps. A kernel that the stride does not divide lacks some: -1.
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

// Lanes x Lanes filters, with one kind of channel along the vectors. Moved entry by entry, the weight of a wide layer
// would cost more than its products.
struct Filters {
  const Problem& p;
  const Index lane_stride, row_stride;
  T* const memory;
  const Index taps = p.kernel[0] * p.kernel[1];
  const bool is_flipped = p.tap_stride[1] < 0;
  const bool is_dense = std::abs(p.tap_stride[1]) == 1 && (p.kernel[0] == 1 || p.tap_stride[0] == p.kernel[1] * p.tap_stride[1]);

  static Index size(const Problem& p) { return (2 * p.kernel[0] * p.kernel[1] + 2) * Lanes * Lanes; }
  INLINE T* tap(Index row, Index number) const { return memory + (row * taps + (is_flipped ? taps - 1 - number : number)) * Lanes; }

  void read(const T* weight) const {
    const T* first = weight - is_flipped * (taps - 1);
    if (is_dense && row_stride == taps) {
      for (Index entry = 0; entry < Lanes * taps; entry += Lanes) transpose(first + entry, lane_stride, memory + entry * Lanes, Lanes);
    } else if (is_dense && lane_stride == taps) {
      T* copy = memory + size(p) / 2;  // whole vectors would reach past the weight's end
      for (Index row = 0; row < Lanes; row++) std::memcpy(copy + row * Lanes * taps, first + row * row_stride, Lanes * taps * sizeof(T));
      for (Index row = 0; row < Lanes; row++)
        for (Index entry = 0; entry < taps; entry += Lanes) transpose(copy + row * Lanes * taps + entry, taps, memory + (row * taps + entry) * Lanes, Lanes);
    } else {
      for_each_entry([&](T& own, Index offset) { own = weight[offset]; });
    }
  }

  void write(T* weight) const {
    if (!is_dense || is_flipped || row_stride != taps) return for_each_entry([&](T& own, Index offset) { weight[offset] = own; });
    for (Index entry = 0; entry < Lanes * taps; entry += Lanes) transpose(memory + entry * Lanes, Lanes, weight + entry, lane_stride);
  }

  template <typename Visit>
  void for_each_entry(Visit visit) const {
    for (Index i = 0; i < p.kernel[0]; i++)
      for (Index j = 0; j < p.kernel[1]; j++)
        for (Index row = 0; row < Lanes; row++)
          for (Index lane = 0; lane < Lanes; lane++)
            visit(tap(row, i * p.kernel[1] + j)[lane], row * row_stride + lane * lane_stride + i * p.tap_stride[0] + j * p.tap_stride[1]);
  }
};

static void count_up(Index* table, Index count, Index step) {
  for (Index i = 0; i < count; i++) table[i] = i * step;
}

// The widest panel that divides these columns.
static int whole_panel(Index columns) {
  const int width = panel_width(columns);
  return columns % (width * Lanes) ? 1 : width;
}

template <bool Up>
static Index convolve(const Problem& p, T* large, T* small, const T* weight, char* memory) {
  const Tiling t{p};
  const Index inner = Up ? t.filters : t.depth, outer = Up ? t.depth : t.filters;
  const Index from_size = Up ? t.small_size : t.large_size, to_size = Up ? t.large_size : t.small_size;
  const int width = whole_panel(outer);
  const Index span = width * Lanes, point_size = inner * outer + Lanes;
  // Large groups, as of a modulated convolution, are packed one by one by the thread that uses them, and stay in cache.
  const bool by_group = p.groups >= 2 * p.threads && t.count <= 4 * MostTiles;
  Arena arena{memory};
  T* packed = arena.take((by_group ? p.threads : p.groups) * Points * point_size);
  T* scratch = arena.take(p.threads * t.thread_size);
  T* staged = arena.take(p.threads * Filters::size(p));
  Index *rows = arena.take<Index>(MostTiles), *steps = arena.take<Index>(inner);
  if (!memory) return arena.used;
  count_up(rows, MostTiles, from_size), count_up(steps, inner, 1);

  const Index inputs = Up ? t.filters : p.large.channels, outputs = Up ? p.large.channels : t.filters;
  auto pack = [&](Index group, Index input, T* packed) {
    const Filters block{p, Up ? p.large_stride : p.small_stride, Up ? p.small_stride : p.large_stride,
                        staged + omp_get_thread_num() * Filters::size(p)};
    for (Index output = 0; output < outputs; output += Lanes) {
      block.read(weight + group * p.group_stride + input * block.row_stride + output * block.lane_stride);
      for (Index phase = 0; phase < t.phases; phase++) {
        const auto taps = t.taps_of(phase);
        const Index column = Up * phase * outputs + output;
        T* into = packed + (column / span * inner + !Up * phase * inputs + input) * span + column % span;
        for (Index row = 0; row < Lanes; row++, into += span)
          transform<Weight0, Weight1>([&](int tap) { return taps[tap] < 0 ? Vector{} : at(block.tap(row, taps[tap])); },
                                      [&](int point, Vector value) { at(into + point * point_size) = value; });
      }
    }
  };
  // Upwards the tiles overlap, so a thread takes whole images.
  const Index unit = Up ? t.per_image : 1, units = t.count / unit;
  const Index rounds = parts(parts(t.count, MostTiles), p.threads), pieces = by_group ? 1 : std::min(units, rounds * p.threads);
#pragma omp parallel num_threads(p.threads)
  {
#pragma omp for
    for (Index task = 0; task < (by_group ? 0 : p.groups * inputs / Lanes); task++)
      pack(task * Lanes / inputs, task * Lanes % inputs, packed + task * Lanes / inputs * Points * point_size);
    T *from = scratch + omp_get_thread_num() * t.thread_size, *to = from + MostTiles * from_size, *spare = to + MostTiles * to_size;
    std::fill_n(spare, 2 * t.spare_size, 0);
#pragma omp for
    for (Index task = 0; task < pieces * p.groups; task++) {
      const Index group = task % p.groups, piece = task / p.groups;
      const Index begin = share(units, piece, pieces) * unit, end = share(units, piece + 1, pieces) * unit;
      T* filters = packed + (by_group ? omp_get_thread_num() : group) * Points * point_size;
      for (Index input = 0; by_group && input < inputs; input += Lanes) pack(group, input, filters);
      for (Index image = begin / unit; Up && image < end / unit; image++)
        for (Index y = 0; y < p.large.size[0]; y++)
          for (Index x = 0; x < p.large.size[1]; x++)
            for (Index c = 0; c < p.large.channels; c += Lanes) at(large + p.large.offset(image, group, y, x) + c) = Vector{};
      for (Index first = begin, block = parts(end - begin, parts(end - begin, MostTiles)); first < end; first += block) {
        const Index count = std::min(block, end - first);
        for (Index tile = 0; tile < count; tile++)
          t.move<!Up, false>(Up ? small : large, group, first + tile, from + tile * from_size, spare);
        const Index next = first + count, last = by_group ? next : next + count;
        Ahead in = t.ahead<!Up>(Up ? small : large, group, next, last, Points), out = t.ahead<Up>(Up ? large : small, group, next, last, Points);
        for (Index point = 0; point < Points; point++, in.fetch(), out.fetch())
          for (Index column = 0; column < outer; column += span)
            multiply(width, from + point * inner, rows, count, steps, inner, filters + point * point_size + column * inner,
                     span, Write{to + point * outer + column, to_size, false});
        for (Index tile = 0; tile < count; tile++)
          t.move<Up, true>(Up ? large : small, group, first + tile, to + tile * to_size, spare);
      }
    }
  }
  return 0;
}

EXPORT(to_small) { return convolve<false>(*problem, large, small, weight, memory); }

EXPORT(to_large) {
  if (!problem->has_unit_stride()) return convolve<true>(*problem, large, small, weight, memory);
  const Problem twin = problem->mirrored(weight);
  return convolve<false>(twin, small, large, weight, memory);
}

EXPORT(to_weight) {
  const Problem& p = *problem;
  const Tiling t{p};
  const int width = whole_panel(t.filters);
  const Index span = width * Lanes, point_size = t.depth * t.filters + Lanes, size = Points * point_size;
  // Small groups take turns on each block, so that the images pass through the cache once.
  const Index together = p.groups * size <= 1 << 17 && t.count >= 8 * p.threads ? p.groups : 1;
  const Index copies = together > 1 ? p.threads : copies_for(p, t.count, 8, p.groups * size);
  const bool keeps_all = copies > 1 || together > 1 || p.groups <= p.threads;
  Arena arena{memory};
  T* sums = arena.take((keeps_all ? copies * p.groups : p.threads) * size);
  T* scratch = arena.take(p.threads * t.thread_size);
  T* staged = arena.take(p.threads * Filters::size(p));
  Index *rows = arena.take<Index>(t.depth), *steps = arena.take<Index>(MostTiles);
  if (!memory) return arena.used;
  count_up(rows, t.depth, 1), count_up(steps, MostTiles, t.large_size);

  const Index channels = p.large.channels;
  auto finish = [&](Index group, Index channel, const T* sums) {
    const Filters block{p, p.small_stride, p.large_stride, staged + omp_get_thread_num() * Filters::size(p)};
    for (Index column = 0; column < t.filters; column += Lanes) {
      for (Index phase = 0; phase < t.phases; phase++) {
        const auto taps = t.taps_of(phase);
        const T* own = sums + (column / span * t.depth + phase * channels + channel) * span + column % span;
        for (Index row = 0; row < Lanes; row++, own += span)
          transform<Adjoint<Weight0>, Adjoint<Weight1>>(
              [&](int point) {
                Vector sum = at(own + point * point_size);
                for (Index copy = 1; copy < copies; copy++) sum += at(own + copy * size + point * point_size);
                return sum;
              },
              [&](int tap, Vector value) {
                if (taps[tap] >= 0) at(block.tap(row, taps[tap])) = value;
              });
      }
      block.write(weight + group * p.group_stride + column * p.small_stride + channel * p.large_stride);
    }
  };
#pragma omp parallel num_threads(p.threads)
  {
    T *V = scratch + omp_get_thread_num() * t.thread_size, *Y = V + MostTiles * t.large_size, *spare = Y + MostTiles * t.small_size;
    std::fill_n(spare, 2 * t.spare_size, 0);
#pragma omp for
    for (Index task = 0; task < p.groups / together * copies; task++) {
      const Index copy = task % copies, begin = share(t.count, copy, copies), end = share(t.count, copy + 1, copies);
      for (Index first = begin, block = parts(end - begin, parts(end - begin, MostTiles)); first < end; first += block) {
        const Index count = std::min(block, end - first), next = first + count, last = together < p.groups ? next : next + count;
        for (Index group = task / copies * together; group < (task / copies + 1) * together; group++) {
          T* own = sums + (keeps_all ? group * copies + copy : omp_get_thread_num()) * size;
          for (Index tile = 0; tile < count; tile++) {
            t.move<true, false>(large, group, first + tile, V + tile * t.large_size, spare);
            t.move<false, false>(small, group, first + tile, Y + tile * t.small_size, spare);
          }
          Ahead one = t.ahead<true>(large, group, next, last, Points), other = t.ahead<false>(small, group, next, last, Points);
          for (Index point = 0; point < Points; point++, one.fetch(), other.fetch())
            for (Index column = 0; column < t.filters; column += span)
              multiply(width, V + point * t.depth, rows, t.depth, steps, count, Y + point * t.filters + column, t.small_size,
                       Write{own + point * point_size + column * t.depth, span, first > begin});
          for (Index channel = 0; copies == 1 && next == end && channel < channels; channel += Lanes) finish(group, channel, own);
        }
      }
    }
#pragma omp for
    for (Index task = 0; task < (copies > 1 ? p.groups * channels / Lanes : 0); task++)
      finish(task * Lanes / channels, task * Lanes % channels, sums + task * Lanes / channels * copies * size);
  }
  return 0;
}
