// Winograd's filtering for a weight that many tiles share. The weight is transformed once, and the tiles in blocks.

template <bool Up>
static Index convolve(const Tiling& t, T* large, T* small, const T* weight, char* memory) {
  const Problem& p = t.p;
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
          transform<Weight0, Weight1>([&](int tap) { return taps[tap] < 0 ? Vector{} : load(block.tap(row, taps[tap])); },
                                      [&](int point, Vector value) { store(into + point * point_size, value); });
      }
    }
  };
  // In a transposed convolution the tiles' results overlap, so each thread takes whole images.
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
            for (Index c = 0; c < p.large.channels; c += Lanes) store(large + p.large.offset(image, group, y, x) + c, Vector{});
      for (Index first = begin, block = parts(end - begin, parts(end - begin, MostTiles)); first < end; first += block) {
        const Index count = std::min(block, end - first);
        for (Index tile = 0; tile < count; tile++)
          t.move<!Up, false>(Up ? small : large, group, first + tile, from + tile * from_size, spare);
        const Index next = first + count, last = by_group ? next : next + count;
        const Index turns = Points * outer / span * (count / tile_rows(width));
        Ahead pair[] = {t.ahead<!Up>(Up ? small : large, group, next, last, turns), t.ahead<Up>(Up ? large : small, group, first, next, turns)};
        for (Index point = 0; point < Points; point++)
          for (Index column = 0; column < outer; column += span)
            multiply(width, from + point * inner, rows, count, steps, inner, filters + point * point_size + column * inner,
                     span, Write{to + point * outer + column, to_size, false, pair},
                     Stretch{filters + point * point_size + (column + span) * inner, span * inner});
        for (Index tile = 0; tile < count; tile++)
          t.move<Up, true>(Up ? large : small, group, first + tile, to + tile * to_size, spare);
      }
    }
  }
  return 0;
}

static Index correlate(const Tiling& t, T* large, T* small, T* weight, char* memory) {
  const Problem& p = t.p;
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
                Vector sum = load(own + point * point_size);
                for (Index copy = 1; copy < copies; copy++) sum += load(own + copy * size + point * point_size);
                return sum;
              },
              [&](int tap, Vector value) {
                if (taps[tap] >= 0) store(block.tap(row, taps[tap]), value);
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
          const Index turns = Points * t.filters / span * (t.depth / tile_rows(width));
          Ahead pair[] = {t.ahead<true>(large, group, next, last, turns), t.ahead<false>(small, group, next, last, turns)};
          for (Index point = 0; point < Points; point++)
            for (Index column = 0; column < t.filters; column += span)
              multiply(width, V + point * t.depth, rows, t.depth, steps, count, Y + point * t.filters + column, t.small_size,
                       Write{own + point * point_size + column * t.depth, span, first > begin, pair},
                       Stretch{own + point * point_size + (column + span) * t.depth, span * t.depth});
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
