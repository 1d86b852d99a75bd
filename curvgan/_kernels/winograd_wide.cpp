// Winograd's filtering where a few tiles meet a large weight, in one group. The spectra of the images are made once,
// and that of the weight a piece at a time, which stays in cache and is used up at once.

// The rows of the weight's spectrum in one panel. They fill about half of the L2 cache.
constexpr Index Piece = std::max(128, 200'000 / (Points * Widest * VectorBytes));

// The spectra of all tiles, in chunks of channels. At one point, a chunk is a dense matrix with a row for each tile.
struct Spectra {
  const Index tiles, phases, channels, chunk;
  const Index row = phases * chunk, point_stride = tiles * row + Lanes;
  T* data = nullptr;

  void reserve(Arena& arena) { data = arena.take(channels / chunk * Points * point_stride); }
  T* matrix(Index channel, Index point) const { return data + (channel / chunk * Points + point) * point_stride; }

  template <bool IsLarge, bool ToImage>
  void move(const Tiling& t, T* images, Index tile, T* spare) const {
    auto place = [&](Index phase, Index c) { return matrix(c, 0) + tile * row + phase * chunk + c % chunk; };
    t.move<IsLarge, ToImage>(images, 0, tile, place, point_stride, spare);
  }
};

// The most channels that divide these, and fit into one piece in all phases.
static Index chunk_of(Index channels, Index phases) {
  Index chunk = std::max(Piece / phases / Lanes, Index(1)) * Lanes;
  while (channels % chunk) chunk -= Lanes;
  return chunk;
}

template <bool Up>
static Index convolve(const Tiling& t, T* large, T* small, const T* weight, char* memory) {
  const Problem& p = t.p;
  const Index inputs = Up ? t.filters : p.large.channels, outputs = Up ? p.large.channels : t.filters;
  const int width = whole_panel(outputs);
  const Index span = width * Lanes, chunk = chunk_of(inputs, t.phases), point_size = t.phases * chunk * span + Lanes;
  Spectra from{t.count, Up ? 1 : t.phases, inputs, chunk}, to{t.count, Up ? t.phases : 1, outputs, span};
  const Index thread_size = Points * point_size + Filters::size(p) + 2 * t.spare_size;
  Arena arena{memory};
  from.reserve(arena), to.reserve(arena);
  T* scratch = arena.take(p.threads * thread_size);
  Index *rows = arena.take<Index>(t.count), *steps = arena.take<Index>(from.row);
  if (!memory) return arena.used;
  count_up(rows, t.count, from.row), count_up(steps, from.row, 1);

#pragma omp parallel num_threads(p.threads)
  {
    T *packed = scratch + omp_get_thread_num() * thread_size, *staged = packed + Points * point_size, *spare = staged + Filters::size(p);
    const Filters block{p, Up ? p.large_stride : p.small_stride, Up ? p.small_stride : p.large_stride, staged};
    std::fill_n(spare, 2 * t.spare_size, 0);
#pragma omp for
    for (Index tile = 0; tile < t.count; tile++) from.move<!Up, false>(t, Up ? small : large, tile, spare);
#pragma omp for
    for (Index output = 0; output < outputs; output += span) {
      for (Index input = 0; input < inputs; input += chunk) {
        for (Index first = 0; first < chunk; first += Lanes) {
          for (Index lane = 0; lane < span; lane += Lanes) {
            block.read(weight + (input + first) * block.row_stride + (output + lane) * block.lane_stride);
            for (Index phase = 0; phase < t.phases; phase++) {
              const auto taps = t.taps_of(phase);
              T* into = packed + (phase * chunk + first) * span + lane;
              for (Index row = 0; row < Lanes; row++, into += span)
                transform<Weight0, Weight1>([&](int tap) { return taps[tap] < 0 ? Vector{} : load(block.tap(row, taps[tap])); },
                                            [&](int point, Vector value) { store(into + point * point_size, value); });
            }
          }
        }
        const bool is_last = input + chunk == inputs;
        const T* next = weight + (is_last ? 0 : input + chunk) * block.row_stride + (output + is_last * span) * block.lane_stride;
        Ahead pair[] = {block.ahead(next, chunk, span, Points * to.phases * (t.count / tile_rows(width))), {}};
        for (Index point = 0; point < Points; point++)
          for (Index phase = 0; phase < to.phases; phase++)
            multiply(width, from.matrix(input, point), rows, t.count, steps, from.row, packed + point * point_size + phase * chunk * span,
                     span, Write{to.matrix(output, point) + phase * span, to.row, input > 0, pair},
                     Stretch{from.matrix(input, point + 1), phase ? 0 : from.point_stride});
      }
    }
    // In a transposed convolution the tiles' results overlap, so each thread takes whole images.
    const Index unit = Up ? t.per_image : 1;
#pragma omp for
    for (Index first = 0; first < t.count; first += unit) {
      for (Index y = 0; Up && y < p.large.size[0]; y++)
        for (Index x = 0; x < p.large.size[1]; x++)
          for (Index c = 0; c < p.large.channels; c += Lanes) store(large + p.large.offset(first / unit, 0, y, x) + c, Vector{});
      for (Index tile = first; tile < first + unit; tile++) to.move<Up, true>(t, Up ? large : small, tile, spare);
    }
  }
  return 0;
}

static Index correlate(const Tiling& t, T* large, T* small, T* weight, char* memory) {
  const Problem& p = t.p;
  const int width = whole_panel(t.filters);
  const Index span = width * Lanes, chunk = chunk_of(p.large.channels, t.phases), panels = t.filters / span;
  Spectra V{t.count, t.phases, p.large.channels, chunk}, Y{t.count, 1, t.filters, span};
  const Index point_size = V.row * span + Lanes, thread_size = Points * point_size + Filters::size(p) + 2 * t.spare_size;
  Arena arena{memory};
  V.reserve(arena), Y.reserve(arena);
  T* scratch = arena.take(p.threads * thread_size);
  Index *rows = arena.take<Index>(V.row), *steps = arena.take<Index>(t.count);
  if (!memory) return arena.used;
  count_up(rows, V.row, 1), count_up(steps, t.count, V.row);

#pragma omp parallel num_threads(p.threads)
  {
    T *sums = scratch + omp_get_thread_num() * thread_size, *staged = sums + Points * point_size, *spare = staged + Filters::size(p);
    const Filters block{p, p.small_stride, p.large_stride, staged};
    std::fill_n(spare, 2 * t.spare_size, 0);
#pragma omp for
    for (Index tile = 0; tile < t.count; tile++) V.move<true, false>(t, large, tile, spare), Y.move<false, false>(t, small, tile, spare);
#pragma omp for
    for (Index task = 0; task < p.large.channels / chunk * panels; task++) {
      const Index channel = task / panels * chunk, column = task % panels * span;
      T* filters = weight + column * p.small_stride + channel * p.large_stride;
      Ahead pair[] = {block.ahead(filters, chunk, span, Points * (V.row / tile_rows(width))), {}};
      for (Index point = 0; point < Points; point++)
        multiply(width, V.matrix(channel, point), rows, V.row, steps, t.count, Y.matrix(column, point), span,
                 Write{sums + point * point_size, span, false, pair}, Stretch{V.matrix(channel, point + 1), V.point_stride});
      for (Index first = 0; first < chunk; first += Lanes) {
        for (Index lane = 0; lane < span; lane += Lanes) {
          for (Index phase = 0; phase < t.phases; phase++) {
            const auto taps = t.taps_of(phase);
            const T* own = sums + (phase * chunk + first) * span + lane;
            for (Index row = 0; row < Lanes; row++, own += span)
              transform<Adjoint<Weight0>, Adjoint<Weight1>>([&](int point) { return load(own + point * point_size); },
                                                            [&](int tap, Vector value) {
                                                              if (taps[tap] >= 0) store(block.tap(row, taps[tap]), value);
                                                            });
          }
          block.write(weight + (column + lane) * p.small_stride + (channel + first) * p.large_stride);
        }
      }
    }
  }
  return 0;
}
