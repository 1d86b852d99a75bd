// Convolutions with one channel a group, on channels-last images. A vector holds neighbouring channels.

constexpr Index BandRows = 16, Run = 8;  // A task computes this many rows of results, and a pass this many columns.

// How one axis of the source is read. A transposed convolution stretches it by the stride, and fills in zeros.
struct Axis {
  Index taps, step, tap_step, origin, stretch;

  Axis(const Problem& p, int axis, bool up)
      : taps(p.kernel[axis]), step(up ? 1 : p.stride[axis]), tap_step(p.dilation[axis]),
        origin(up ? p.padding[axis] - (taps - 1) * tap_step : -p.padding[axis]), stretch(up ? p.stride[axis] : 1) {}
  Index extent(Index results) const { return (results - 1) * step + (taps - 1) * tap_step + 1; }
};

// A padded copy of what one band of results reads, for one vector of channels.
struct Band {
  const Problem& p;
  const Image &source, &target;
  const Axis y, x;
  const Index taps = y.taps * x.taps, vectors = parts(p.groups, Lanes), per_image = parts(target.size[0], BandRows);
  const Index width = x.extent(parts(target.size[1], Run) * Run), size = y.extent(std::min(BandRows, target.size[0])) * width * Lanes;

  Band(const Problem& p, bool up) : p(p), source(up ? p.small : p.large), target(up ? p.large : p.small), y(p, 0, up), x(p, 1, up) {}

  void fill(T* copy, const T* images, Index image, Index top, Index rows, Index channel) const {
    const Leading leading(p.groups - channel);
    const Index first = std::max(parts(x.origin, x.stretch), Index(0));
    std::fill_n(copy, y.extent(rows) * width * Lanes, 0);
    for (Index i = 0; i < y.extent(rows); i++) {
      const Index row = top * y.step + y.origin + i;
      if (row < 0 || row % y.stretch || row / y.stretch >= source.size[0]) continue;
      const T* from = images + source.offset(image, channel, row / y.stretch, 0);
      for (Index column = first; column < source.size[1] && column * x.stretch - x.origin < width; column++)
        store(copy + (i * width + column * x.stretch - x.origin) * Lanes, leading.load(from + column * source.stride[1]));
    }
  }

  // Where a tap of the band's first result lies in the copy, and where a channel's tap lies in the weight.
  Index place(Index tap) const { return (tap / x.taps * y.tap_step * width + tap % x.taps * x.tap_step) * Lanes; }
  Index entry(Index tap, Index channel) const { return channel * p.group_stride + tap / x.taps * p.tap_stride[0] + tap % x.taps * p.tap_stride[1]; }
};

static Index convolve(const Problem& p, bool up, const T* from, T* to, const T* weight, char* memory) {
  const Band band(p, up);
  const Image& target = band.target;
  const Index taps = band.taps, step = band.x.step * Lanes;
  Arena arena{memory};
  T *packed = arena.take(band.vectors * taps * Lanes), *copies = arena.take(p.threads * band.size);
  Index* places = arena.take<Index>(taps);
  if (!memory) return arena.used;
  for (Index tap = 0; tap < taps; tap++) {
    places[tap] = band.place(tap);
    const T* first = weight + band.entry(up ? taps - 1 - tap : tap, 0);
    for (Index c = 0; c < band.vectors * Lanes; c++) packed[(c / Lanes * taps + tap) * Lanes + c % Lanes] = c < p.groups ? first[c * p.group_stride] : 0;
  }
#pragma omp parallel for num_threads(p.threads)
  for (Index task = 0; task < p.images * band.per_image * band.vectors; task++) {
    const Index channel = task % band.vectors * Lanes, image = task / band.vectors / band.per_image;
    const Index top = task / band.vectors % band.per_image * BandRows, rows = std::min(BandRows, target.size[0] - top);
    const Leading leading(p.groups - channel);
    T* copy = copies + omp_get_thread_num() * band.size;
    band.fill(copy, from, image, top, rows, channel);
    for (Index y = 0; y < rows; y++) {
      for (Index x = 0; x < target.size[1]; x += Run) {
        const T* corner = copy + y * band.y.step * band.width * Lanes + x * step;
        Vector sums[Run] = {};
        for (Index tap = 0; tap < taps; tap++) {
          const Vector factor = load(packed + channel * taps + tap * Lanes);
          UNROLLED for (int i = 0; i < Run; i++) sums[i] += factor * load(corner + places[tap] + i * step);
        }
        UNROLLED for (int i = 0; i < Run; i++)
          if (x + i < target.size[1]) leading.store(to + target.offset(image, channel, top + y, x + i), sums[i]);
      }
    }
  }
  return 0;
}

EXPORT(to_small) { return convolve(*problem, false, large, small, weight, memory); }

EXPORT(to_large) { return convolve(*problem, true, small, large, weight, memory); }

EXPORT(to_weight) {
  const Problem& p = *problem;
  const Band band(p, false);
  const Index taps = band.taps, size = band.vectors * taps * Lanes, step = band.x.step * Lanes;
  const Index line = parts(p.small.size[1], Run) * Run * Lanes, thread_size = size + band.size + BandRows * line;
  const Index tasks = p.images * band.per_image * band.vectors;
  Arena arena{memory};
  T* scratch = arena.take(p.threads * thread_size);
  if (!memory) return arena.used;
#pragma omp parallel for num_threads(p.threads)
  for (Index part = 0; part < p.threads; part++) {
    T *totals = scratch + part * thread_size, *copy = totals + size, *factors = copy + band.size;
    std::fill_n(totals, thread_size, 0);
    for (Index task = share(tasks, part, p.threads); task < share(tasks, part + 1, p.threads); task++) {
      const Index channel = task % band.vectors * Lanes, image = task / band.vectors / band.per_image;
      const Index top = task / band.vectors % band.per_image * BandRows, rows = std::min(BandRows, p.small.size[0] - top);
      const Leading leading(p.groups - channel);
      band.fill(copy, large, image, top, rows, channel);
      for (Index y = 0; y < rows; y++)
        for (Index x = 0; x < p.small.size[1]; x++) store(factors + y * line + x * Lanes, leading.load(small + p.small.offset(image, channel, top + y, x)));
      for (Index tap = 0; tap < taps; tap++) {
        Vector sums[Run] = {};
        for (Index y = 0; y < rows; y++) {
          const T* read = copy + y * band.y.step * band.width * Lanes + band.place(tap);
          auto term = [&](Index x) { return load(factors + y * line + x * Lanes) * load(read + x * step); };
          Index x = 0;
          for (; x + Run <= p.small.size[1]; x += Run)
            UNROLLED for (int i = 0; i < Run; i++) sums[i] += term(x + i);
          // The last run stops at the row's end, since no window holds the pixels beyond it.
          UNROLLED for (int i = 0; i < Run - 1; i++)
            if (x + i < p.small.size[1]) sums[i] += term(x + i);
        }
        UNROLLED for (int i = 1; i < Run; i++) sums[0] += sums[i];
        add_to(totals + channel * taps + tap * Lanes, sums[0]);
      }
    }
  }
  for (Index tap = 0; tap < taps; tap++) {
    T* first = weight + band.entry(tap, 0);
    for (Index c = 0; c < p.groups; c++) {
      T sum = 0;
      for (Index part = 0; part < p.threads; part++) sum += scratch[part * thread_size + (c / Lanes * taps + tap) * Lanes + c % Lanes];
      first[c * p.group_stride] = sum;
    }
  }
  return 0;
}
