// Keeps each pixel to its own windows. Winograd's transforms mix all pixels of a tile, and those that a result cannot
// see cancel only up to rounding. That is harmless while they are about as large as those that it does see. The results
// for which it is not are found from the pixels' magnitudes, and are computed again from their windows alone.

// The two kernels that include this file define these.
template <bool Up>
static Index convolve(const Tiling& t, T* large, T* small, const T* weight, char* memory);
static Index correlate(const Tiling& t, T* large, T* small, T* weight, char* memory);

constexpr T MostContrast = 64;  // A tile's largest pixel may be this many times as large as a window's largest.
constexpr T Huge = std::numeric_limits<T>::max() / (1 << 24);  // From here on, a transform might overflow.
constexpr T Outlying = 1 << 12;  // A pixel that is this many times an image's typical one is an outlier.
constexpr Index MostListed = 256;  // This many results share one pass over the weight.

struct Span {
  Index begin, end;
};

struct Extremes {
  T least = Infinity, most = 0;

  Extremes(const T* magnitudes, Index count) {
    Vector low = Vector{} + Infinity, high = {};
    Index i = 0;
    for (; i + Lanes <= count; i += Lanes) {
      const Vector own = load(magnitudes + i);
      low = own < low ? own : low, high = own > high ? own : high;
    }
    for (; i < count; i++) least = std::min(least, magnitudes[i]), most = std::max(most, magnitudes[i]);
    UNROLLED for (int lane = 0; lane < Lanes; lane++) least = std::min(least, T(low[lane])), most = std::max(most, T(high[lane]));
  }
  bool are_close() const { return most < Huge && most <= least * MostContrast; }
};

// About the geometric mean of the magnitudes that are not zero, since the bits of a float grow as its logarithm does.
static T typical(const T* magnitudes, Index count) {
  Index total = 0, counted = 0;
  for (Index i = 0; i < count; i++) {
    const float magnitude = magnitudes[i];
    int32_t bits;
    std::memcpy(&bits, &magnitude, sizeof bits);
    total += bits, counted += bits != 0;
  }
  const int32_t bits = total / std::max(counted, Index(1));
  float mean;
  std::memcpy(&mean, &bits, sizeof mean);
  return mean;
}

// The rows or columns of an image that a tile covers, given its position along that axis.
template <bool IsLarge>
static Span covered(const Problem& p, int axis, Index tile) {
  const Index step = axis ? Across : Down, first = tile * step;
  if (!IsLarge) return {first, std::min(first + step, p.small.size[axis])};
  const Index begin = first * p.stride[axis] - p.padding[axis], length = axis ? Large1::columns : Large0::columns;
  return {std::max(begin, Index(0)), std::min(begin + length * p.stride[axis], p.large.size[axis])};
}

template <bool IsLarge>
static T largest_in_tile(const Tiling& t, const T* magnitudes, Index row, Index column) {
  const Span down = covered<IsLarge>(t.p, 0, row), across = covered<IsLarge>(t.p, 1, column);
  const Index width = (IsLarge ? t.p.large : t.p.small).size[1];
  T largest = 0;
  for (Index y = down.begin; y < down.end; y++)
    for (Index x = across.begin; x < across.end; x++) largest = std::max(largest, magnitudes[y * width + x]);
  return largest;
}

// Along one axis, the pixel that a result reads through a tap, or -1 if there is none.
template <bool Up>
static INLINE Index read_through(const Problem& p, int axis, Index result, Index tap) {
  const Index stride = p.stride[axis], stretched = result + p.padding[axis] - tap;
  if (Up && (stretched < 0 || stretched % stride)) return -1;
  const Index pixel = Up ? stretched / stride : result * stride - p.padding[axis] + tap;
  return 0 <= pixel && pixel < (Up ? p.small : p.large).size[axis] ? pixel : -1;
}

// Mends a convolution's results. With `Up` those are the large image.
template <bool Up>
struct Windows {
  enum Need : char { Nothing, Zero, Again };
  struct Pixel {
    Index image, y, x;
  };

  const Tiling& t;
  const T *from, *weight;
  T* to;
  const Problem& p = t.p;
  const Image &source = Up ? p.small : p.large, &target = Up ? p.large : p.small;
  const Index taps = p.kernel[0] * p.kernel[1], targets = target.size[0] * target.size[1];
  bool* is_used = nullptr;  // For each tap, whether any filter has a weight there. A masked convolution leaves some out.
  Index* reads[2] = {};  // For each axis, a table of `read_through`.

  Index mend(char* memory) {
    Arena arena{memory};
    is_used = arena.take<bool>(taps);
    for (int axis : {0, 1}) reads[axis] = arena.take<Index>(target.size[axis] * p.kernel[axis]);
    Need* needs = arena.take<Need>(p.threads * targets);
    T* staged = arena.take(p.threads * Filters::size(p));
    if (!memory) return arena.used;

    const bool all_see_a_pixel = fill_tables();
#pragma omp parallel for num_threads(p.threads)
    for (Index part = 0; part < p.threads; part++) {
      const Index count = p.groups * p.images, end = share(count, part + 1, p.threads);
      Pixel listed[MostListed];
      Index length = 0;
      for (Index task = share(count, part, p.threads); task < end; task++) {
        const Index group = task / p.images, image = task % p.images;
        auto finish = [&] { compute(listed, std::exchange(length, 0), group, staged + part * Filters::size(p)); };
        const T* magnitudes = t.magnitudes_of<!Up>(image, group);
        Need* own = needs + part * targets;
        const bool is_even = all_see_a_pixel && Extremes(magnitudes, source.size[0] * source.size[1]).are_close();
        if (!is_even && find_needs(magnitudes, own))
          for (Index y = 0; y < target.size[0]; y++)
            for (Index x = 0; x < target.size[1]; x++, own++) {
              T* result = to + target.offset(image, group, y, x);
              // A product keeps the NaN that comes from a weight.
              for (Index c = 0; *own == Zero && c < target.channels; c += Lanes) store(result + c, load(result + c) * 0 + 0);
              if (*own == Again) listed[length++] = {image, y, x};
              if (length == MostListed) finish();
            }
        if (length && (image + 1 == p.images || task + 1 == end)) finish();
      }
    }
    return 0;
  }

  // Tells whether every window is sure to hold a pixel, and not padding alone.
  bool fill_tables() {
    bool all_see_a_pixel = true;
    for (Index tap = 0; tap < taps; tap++) all_see_a_pixel &= is_used[tap] = has_a_weight(tap);
    for (int axis : {0, 1})
      for (Index result = 0; result < target.size[axis]; result++) {
        Index* own = reads[axis] + result * p.kernel[axis];
        for (Index tap = 0; tap < p.kernel[axis]; tap++) own[tap] = read_through<Up>(p, axis, result, tap);
        all_see_a_pixel &= *std::max_element(own, own + p.kernel[axis]) >= 0;
      }
    return all_see_a_pixel;
  }

  bool has_a_weight(Index tap) const {
    const T* first = weight + tap / p.kernel[1] * p.tap_stride[0] + tap % p.kernel[1] * p.tap_stride[1];
    for (Index group = 0; group < p.groups; group++)
      for (Index filter = 0; filter < p.small.channels; filter++)
        for (Index c = 0; c < p.large.channels; c++)
          if (first[group * p.group_stride + filter * p.small_stride + c * p.large_stride] != 0) return true;
    return false;
  }

  // Calls `visit` with each tap of a result and the pixel under it, until that returns true.
  template <typename Visit>
  INLINE void for_window(Index y, Index x, Visit visit) const {
    const Index *rows = reads[0] + y * p.kernel[0], *columns = reads[1] + x * p.kernel[1];
    for (Index i = 0; i < p.kernel[0]; i++)
      for (Index j = 0; rows[i] >= 0 && j < p.kernel[1]; j++)
        if (columns[j] >= 0 && visit(i * p.kernel[1] + j, rows[i], columns[j])) return;
  }

  // Notes what each result of one image needs, and tells whether any needs something.
  bool find_needs(const T* magnitudes, Need* needs) const {
    std::fill_n(needs, targets, Nothing);
    bool found = false;
    for (Index row = 0; row < t.rows; row++)
      for (Index column = 0; column < t.columns; column++) {
        const T largest = largest_in_tile<!Up>(t, magnitudes, row, column), enough = largest / MostContrast;
        const Span down = covered<Up>(p, 0, row), across = covered<Up>(p, 1, column);
        for (Index y = down.begin; largest > 0 && y < down.end; y++)
          for (Index x = across.begin; x < across.end; x++) {
            T seen = 0;
            for_window(y, x, [&](Index tap, Index i, Index j) {
              if (is_used[tap]) seen = std::max(seen, magnitudes[i * source.size[1] + j]);
              return seen > enough;
            });
            if (seen > enough && largest < Huge) continue;
            Need& need = needs[y * target.size[1] + x];
            need = std::max(need, seen == 0 && largest < Huge ? Zero : Again);
            found = true;
          }
      }
    return found;
  }

  void compute(const Pixel* listed, Index count, Index group, T* staged) const {
    const Filters block{p, Up ? p.large_stride : p.small_stride, Up ? p.small_stride : p.large_stride, staged};
    for (Index output = 0; output < target.channels; output += Lanes)
      for (Index input = 0; input < source.channels; input += Lanes) {
        block.read(weight + group * p.group_stride + input * block.row_stride + output * block.lane_stride);
        for (const Pixel* own = listed; own != listed + count; own++) {
          Vector sums[Lanes] = {};
          for_window(own->y, own->x, [&](Index tap, Index i, Index j) {
            const T *pixel = from + source.offset(own->image, group, i, j) + input, *filters = block.tap(0, tap);
            UNROLLED for (int row = 0; row < Lanes; row++) sums[row] += pixel[row] * load(filters + row * taps * Lanes);
            return false;
          });
          UNROLLED for (int row = 1; row < Lanes; row++) sums[0] += sums[row];
          T* result = to + target.offset(own->image, group, own->y, own->x) + output;
          store(result, input ? load(result) + sums[0] : sums[0]);
        }
      }
  }
};

// Mends a weight's gradient. Each tap adds up the products of some pairs of pixels, but is rounded as if it had
// multiplied the largest two of each tile.
struct Pairs {
  const Tiling& t;
  const T *large, *small;
  T* weight;
  const Problem& p = t.p;
  const Index taps = p.kernel[0] * p.kernel[1];

  Index mend(char* memory) const {
    Arena arena{memory};
    double* sizes = arena.take<double>(p.groups * p.images * (taps + 1));
    bool* is_spoilt = arena.take<bool>(p.groups);
    T* staged = arena.take(p.threads * Filters::size(p));
    if (!memory) return arena.used;

    const Index columns = p.small.channels / Lanes, blocks = columns * (p.large.channels / Lanes);
#pragma omp parallel num_threads(p.threads)
    {
#pragma omp for
      for (Index task = 0; task < p.groups * p.images; task++) measure(task % p.images, task / p.images, sizes + task * (taps + 1));
#pragma omp for
      for (Index group = 0; group < p.groups; group++) {
        double* totals = sizes + group * p.images * (taps + 1);
        for (Index image = 1; image < p.images; image++)
          for (Index i = 0; i <= taps; i++) totals[i] += totals[image * (taps + 1) + i];
        is_spoilt[group] = !(totals[taps] < Huge && totals[taps] <= MostContrast * *std::min_element(totals, totals + taps));
      }
#pragma omp for
      for (Index task = 0; task < p.groups * blocks; task++)
        if (is_spoilt[task / blocks])
          compute(task / blocks, task % blocks / columns * Lanes, task % columns * Lanes, staged + omp_get_thread_num() * Filters::size(p));
    }
    return 0;
  }

  // Along one axis, the pixels of the small image that meet one of the large image through this tap.
  Span paired(int axis, Index tap) const {
    const Index shift = p.padding[axis] - tap, stride = p.stride[axis];
    return {std::max(parts(shift, stride), Index(0)), std::min(parts(p.large.size[axis] + shift, stride), p.small.size[axis])};
  }

  // For one image, writes a lower bound on the size of each tap's sum, and then the size that its rounding depends on.
  void measure(Index image, Index group, double* sizes) const {
    const T *x = t.magnitudes_of<true>(image, group), *g = t.magnitudes_of<false>(image, group);
    const Extremes of_x(x, p.large.size[0] * p.large.size[1]), of_g(g, p.small.size[0] * p.small.size[1]);
    const double least = double(of_x.least) * of_g.least, most = double(of_x.most) * of_g.most;
    // An image whose pixels are much alike is judged by its extremes alone.
    const bool is_even = most <= least * MostContrast;
    // An outlier may lie in one channel alone. It must not vouch for the sums of the others, so it counts for less.
    const T most_x = is_even ? 0 : Outlying * typical(x, p.large.size[0] * p.large.size[1]);
    const T most_g = is_even ? 0 : Outlying * typical(g, p.small.size[0] * p.small.size[1]);
    for (Index tap = 0; tap < taps; tap++) {
      const Index i = tap / p.kernel[1], j = tap % p.kernel[1];
      const Span down = paired(0, i), across = paired(1, j);
      double sum = is_even ? least * std::max(down.end - down.begin, Index(0)) * std::max(across.end - across.begin, Index(0)) : 0;
      for (Index y = down.begin; !is_even && y < down.end; y++) {
        const T *row = x + (y * p.stride[0] - p.padding[0] + i) * p.large.size[1] - p.padding[1] + j, *factors = g + y * p.small.size[1];
#pragma omp simd reduction(+ : sum)
        for (Index column = across.begin; column < across.end; column++)
          sum += double(std::min(row[column * p.stride[1]], most_x)) * std::min(factors[column], most_g);
      }
      sizes[tap] = sum;
    }
    sizes[taps] = of_x.most >= Huge || of_g.most >= Huge ? Infinity : is_even ? most * t.per_image : 0;
    for (Index row = 0; !is_even && row < t.rows; row++)
      for (Index column = 0; column < t.columns; column++)
        sizes[taps] += double(largest_in_tile<true>(t, x, row, column)) * largest_in_tile<false>(t, g, row, column);
  }

  // Computes Lanes x Lanes filters from the pairs themselves.
  void compute(Index group, Index channel, Index filter, T* staged) const {
    const Filters block{p, p.small_stride, p.large_stride, staged};
    std::fill_n(staged, taps * Lanes * Lanes, 0);
    for (Index image = 0; image < p.images; image++)
      for (Index tap = 0; tap < taps; tap++) {
        const Index i = tap / p.kernel[1], j = tap % p.kernel[1];
        const Span down = paired(0, i), across = paired(1, j);
        Vector sums[Lanes] = {};
        for (Index y = down.begin; y < down.end; y++)
          for (Index x = across.begin; x < across.end; x++) {
            const T* pixel = large + p.large.offset(image, group, y * p.stride[0] - p.padding[0] + i, x * p.stride[1] - p.padding[1] + j);
            const Vector factor = load(small + p.small.offset(image, group, y, x) + filter);
            UNROLLED for (int row = 0; row < Lanes; row++) sums[row] += pixel[channel + row] * factor;
          }
        UNROLLED for (int row = 0; row < Lanes; row++) add_to(block.tap(row, tap), sums[row]);
      }
    block.write(weight + group * p.group_stride + filter * p.small_stride + channel * p.large_stride);
  }
};

// Runs a kernel and then its mending, which use the same scratch memory one after the other.
template <typename Kernel, typename Mend>
static Index with_magnitudes(const Problem& p, bool of_small, bool of_large, char* memory, Kernel kernel, Mend mend) {
  Arena arena{memory};
  const Index counts[] = {of_small * p.images * p.groups * p.small.size[0] * p.small.size[1],
                          of_large * p.images * p.groups * p.large.size[0] * p.large.size[1]};
  const Tiling t{p, {arena.take(counts[0]), arena.take(counts[1])}};
  if (!memory) return arena.used + std::max(kernel(t, nullptr), mend(t, nullptr));
  kernel(t, memory + arena.used);
  return mend(t, memory + arena.used);
}

template <bool Up>
static Index convolve_within_windows(const Problem& p, T* large, T* small, const T* weight, char* memory) {
  return with_magnitudes(
      p, Up, !Up, memory, [=](const Tiling& t, char* scratch) { return convolve<Up>(t, large, small, weight, scratch); },
      [=](const Tiling& t, char* scratch) { return Windows<Up>{t, Up ? small : large, weight, Up ? large : small}.mend(scratch); });
}

EXPORT(to_small) { return convolve_within_windows<false>(*problem, large, small, weight, memory); }

EXPORT(to_large) {
  if (!problem->has_unit_stride()) return convolve_within_windows<true>(*problem, large, small, weight, memory);
  const Problem twin = problem->mirrored(weight);
  return convolve_within_windows<false>(twin, small, large, weight, memory);
}

EXPORT(to_weight) {
  return with_magnitudes(
      *problem, true, true, memory, [=](const Tiling& t, char* scratch) { return correlate(t, large, small, weight, scratch); },
      [=](const Tiling& t, char* scratch) { return Pairs{t, large, small, weight}.mend(scratch); });
}
