// Any convolution as matrix products that read the patches in place.

// How one axis of the source is read, and where the results go. Each position yields `phases` results.
struct Axis {
  Index positions, taps, step, tap_step, origin, phases, first_result;

  Index extent() const { return (positions - 1) * step + (taps - 1) * tap_step + 1; }
};

static Axis downwards(const Problem& p, int axis) {
  return {p.small.size[axis], p.kernel[axis], p.stride[axis], p.dilation[axis], -p.padding[axis], 1, 0};
}

// A transposed convolution is one of stride 1, with a set of output channels for each phase of the stride.
static Axis upwards(const Problem& p, int axis) {
  const Index s = p.stride[axis], pad = p.padding[axis], taps = parts(p.kernel[axis], s), first = pad / s;
  const Index positions = (p.large.size[axis] - 1 + pad) / s - first + 1;
  return {positions, taps, 1, p.dilation[axis], first - (taps - 1) * p.dilation[axis], s, first * s - pad};
}

// The matrix of all patches, as a table of where its rows start and one of where its columns lie in a row.
struct Patches {
  const Problem& p;
  const Image& source;
  const Axis y, x;
  const Index count = p.images * y.positions * x.positions, depth = y.taps * x.taps * source.channels;
  const bool is_copied = p.groups > 1 || source.channel_stride != 1 || !source.has(y.origin, x.origin) ||
                         !source.has(y.origin + y.extent() - 1, x.origin + x.extent() - 1);
  const Index line = x.extent() * source.channels, group_size = p.images * y.extent() * line;
  T* data = nullptr;
  Index *rows = nullptr, *steps = nullptr;

  void reserve(Arena& arena) {
    data = arena.take(is_copied ? p.groups * group_size : 0);
    rows = arena.take<Index>(count);
    steps = arena.take<Index>(depth);
  }

  // All threads of a parallel region call this. The copy is padded, and keeps the groups apart.
  void fill(T* images) {
    const Index channels = source.channels, height = y.extent(), width = x.extent();
    const Index image = is_copied ? height * line : source.image_stride;
    const Index down = is_copied ? line : source.stride[0], across = is_copied ? channels : source.stride[1];
#pragma omp single nowait
    {
      Index *row = rows, *step = steps;
      for (Index n = 0; n < p.images; n++)
        for (Index i = 0; i < y.positions; i++)
          for (Index j = 0; j < x.positions; j++) *row++ = n * image + i * y.step * down + j * x.step * across;
      for (Index i = 0; i < y.taps; i++)
        for (Index j = 0; j < x.taps; j++)
          for (Index c = 0; c < channels; c++) *step++ = i * y.tap_step * down + j * x.tap_step * across + c;
      if (!is_copied) data = images + source.offset(0, 0, y.origin, x.origin);
    }
#pragma omp for
    for (Index row = 0; row < (is_copied ? p.images * height : 0); row++) {
      const Index i = row % height + y.origin;
      if (p.groups == 1 && source.is_dense()) {
        const Index first = std::clamp(-x.origin, Index(0), width), last = std::clamp(source.size[1] - x.origin, first, width);
        const T* from = images + source.offset(row / height, 0, i, first + x.origin);
        copy_padded(data + row * line, from, 0, first * channels);
        copy_padded(data + row * line + first * channels, from, source.has(i, 0) * (last - first) * channels, line - first * channels);
        continue;
      }
      for (Index j = 0; j < width; j++) {
        const bool inside = source.has(i, j + x.origin);
        for (Index group = 0; group < p.groups; group++) {
          T* to = data + group * group_size + row * line + j * channels;
          copy_row(to, images + source.offset(row / height, group, i, j + x.origin), source.channel_stride, inside * channels, channels);
        }
      }
    }
  }

  // The memory to prefetch: one part of where a group's patches from `first` to `last` start.
  Ahead ahead(Index group, Index first, Index last, Index part, Index all, Index turns) const {
    const Index begin = rows[std::min(first, count - 1)], size = rows[std::min(last, count - 1)] - begin;
    const T* start = data + group * group_size + begin + steps[depth - 1];
    return {start + share(size, part, all), start + share(size, part + 1, all), turns};
  }

  // The given number of entries, followed by zeros.
  static INLINE void copy_row(T* to, const T* from, Index stride, Index count, Index size) {
    if (stride == 1 || count <= 1) return copy_padded(to, from, count, size);
    for (Index c = 0; c < size; c++) to[c] = c < count ? from[c * stride] : 0;
  }
};

// A product with zero stays zero unless the factor is infinite or NaN. The count is a whole number of vectors.
static bool are_finite(const T* values, Index count) {
  decltype(Vector{} != Vector{}) is_spoilt = {};
  for (Index i = 0; i < count; i += Lanes) is_spoilt |= load(values + i) * 0 != 0;
  for (int lane = 0; lane < Lanes; lane++)
    if (is_spoilt[lane]) return false;
  return true;
}

static Index convolve(const Problem& p, bool up, T* from, T* to, const T* weight, char* memory) {
  constexpr Index Block = 96;  // This many patches stay in cache while all panels are applied to them.
  const Image& target = up ? p.large : p.small;
  Patches patches{p, up ? p.small : p.large, (up ? upwards : downwards)(p, 0), (up ? upwards : downwards)(p, 1)};
  const Axis y = patches.y, x = patches.x;
  const Index columns = y.phases * x.phases * target.channels, depth = patches.depth, inputs = patches.source.channels;
  const int width = panel_width(columns);
  const Index span = width * Lanes, panels = parts(columns, span), blocks = parts(patches.count, Block);
  Arena arena{memory};
  patches.reserve(arena);
  T* packed = arena.take(p.groups * panels * depth * span);
  const bool packs_vectors = inputs % Lanes == 0 && target.channels % Lanes == 0;
  T* staged = arena.take(packs_vectors * p.threads * Filters::size(p));
  if (!memory) return arena.used;

  const Index in_stride = up ? p.small_stride : p.large_stride, out_stride = up ? p.large_stride : p.small_stride;
  const bool is_dense = !up && columns % span == 0 && target.has_even_pixels();
  const bool lacks_taps = up && (p.kernel[0] % p.stride[0] || p.kernel[1] % p.stride[1]);
  const bool has_plain_rows = !up && target.has_even_pixels();
  // The most results that lie side by side, and never straddle two phases.
  const Index run = target.channel_stride != 1 ? 1 : target.channels % Lanes == 0 ? Lanes : target.channels % 4 == 0 && Lanes > 4 ? 4 : 1;
#pragma omp parallel num_threads(p.threads)
  {
    // Which tap of the kernel a tap of the patches stands for, in one phase of the results.
    auto tap_at = [&](Index phase, Index tap) {
      const Index i = up ? (y.taps - 1 - tap / x.taps) * y.phases + phase / x.phases : tap / x.taps;
      const Index j = up ? (x.taps - 1 - tap % x.taps) * x.phases + phase % x.phases : tap % x.taps;
      return std::pair{i, j};
    };
    const Filters block{p, out_stride, in_stride, staged + omp_get_thread_num() * Filters::size(p)};
#pragma omp for nowait
    for (Index task = 0; task < (packs_vectors ? p.groups * target.channels / Lanes : 0); task++) {
      const Index group = task * Lanes / target.channels, output = task * Lanes % target.channels;
      for (Index input = 0; input < inputs; input += Lanes) {
        block.read(weight + group * p.group_stride + output * out_stride + input * in_stride);
        for (Index phase = 0; phase < y.phases * x.phases; phase++) {
          const Index column = phase * target.channels + output;
          T* into = packed + ((group * panels + column / span) * depth + input) * span + column % span;
          for (Index tap = 0; tap < y.taps * x.taps; tap++, into += inputs * span) {
            const auto [i, j] = tap_at(phase, tap);
            const bool exists = i < p.kernel[0] && j < p.kernel[1];
            for (Index row = 0; row < Lanes; row++) store(into + row * span, exists ? load(block.tap(row, i * p.kernel[1] + j)) : Vector{});
          }
        }
      }
    }
#pragma omp for nowait
    for (Index panel = 0; panel < p.groups * panels; panel++) {
      // After the vectors, only the zeros beyond the last column are left.
      for (Index lane = packs_vectors ? columns - panel % panels * span : 0; lane < span; lane++) {
        const Index column = panel % panels * span + lane, phase = column / target.channels;
        const T* filter = weight + panel / panels * p.group_stride + column % target.channels * out_stride;
        for (Index tap = 0; tap < y.taps * x.taps; tap++) {
          const auto [i, j] = tap_at(phase, tap);
          const bool exists = column < columns && i < p.kernel[0] && j < p.kernel[1];
          const T* entry = filter + i * p.tap_stride[0] + j * p.tap_stride[1];
          T* place = packed + (panel * depth + tap * inputs) * span + lane;
          for (Index c = 0; c < inputs; c++) place[c * span] = exists ? entry[c * in_stride] : 0;
        }
      }
    }
    patches.fill(from);
    alignas(64) T results[Block * 4 * Lanes];
    Index known = -1, image[Block], top[Block], left[Block];
#pragma omp for
    for (Index task = 0; task < blocks * p.groups * panels; task++) {
      // A group whose filters fill the cache is finished before the next. Small ones share the result's cache lines.
      const bool by_group = depth * columns > 8192;
      const Index panel = task % panels, rest = task / panels, start = panel * span;
      const Index group = by_group ? rest / blocks : rest % p.groups;
      const Index first = (by_group ? rest % blocks : rest / p.groups) * Block, count = std::min(Block, patches.count - first);
      T* place = to + first * target.stride[1] + group * target.channels + start;
      const Index later = is_dense && p.groups == 1 ? Block * columns : 0;
      const T* next = to + (first + Block) * columns;
      Ahead pair[] = {patches.ahead(group, first + Block, first + 2 * Block, panel, panels, Block / 8),
                      {next + share(later, panel, panels), next + share(later, panel + 1, panels), Block / 8}};
      const T *a = patches.data + group * patches.group_size, *b = packed + (group * panels + panel) * depth * span;
      Write write = is_dense ? Write{place, target.stride[1], false, pair} : Write{results, span, false, pair};
      // Where the stride does not divide the kernel, a phase lacks its first taps. A panel within one phase skips them.
      const Index phase = start / target.channels;
      const bool is_one_phase = up && phase == (std::min(columns, start + span) - 1) / target.channels;
      const auto [first_down, first_across] = tap_at(phase, 0);
      const Index skipped_down = is_one_phase && y.taps > 1 && first_down >= p.kernel[0];
      const Index skipped_across = is_one_phase && x.taps > 1 && first_across >= p.kernel[1];
      for (Index i = skipped_down; i < (skipped_across ? y.taps : skipped_down + 1); i++, write.adds = true) {
        const Index begin = (i * x.taps + skipped_across) * inputs, end = skipped_across ? (i + 1) * x.taps * inputs : depth;
        multiply(width, a, patches.rows + first, count, patches.steps + begin, end - begin, b + begin * span, span, write);
      }
      // In other panels the lacking taps are zeros, which a pixel that is not finite turns into NaN. Those results are
      // computed again from the taps that exist.
      const bool has_zero_taps = lacks_taps && !(is_one_phase && y.taps > 1 && x.taps > 1);
      for (Index entry = 0, end = has_zero_taps && !are_finite(results, count * span) ? count * span : 0; entry < end; entry++) {
        if (results[entry] == results[entry]) continue;
        const Index lane = entry % span;
        const T* patch = a + patches.rows[first + entry / span];
        results[entry] = 0;
        for (Index tap = 0; tap < y.taps * x.taps; tap++) {
          const auto [i, j] = tap_at((start + lane) / target.channels, tap);
          for (Index k = tap * inputs; i < p.kernel[0] && j < p.kernel[1] && k < (tap + 1) * inputs; k++)
            results[entry] += patch[patches.steps[k]] * b[k * span + lane];
        }
      }
      for (Index row = 0, used = std::min(span, columns - start); has_plain_rows && !is_dense && row < count; row++)
        copy_padded(place + row * target.stride[1], results + row * span, used, used);
      if (has_plain_rows) continue;
      for (Index row = 0; known != first && row < count; row++) {
        const uint32_t line = uint32_t(first + row) / uint32_t(x.positions);
        image[row] = line / uint32_t(y.positions);
        top[row] = (line - image[row] * y.positions) * y.phases + y.first_result;
        left[row] = (first + row - line * x.positions) * x.phases + x.first_result;
      }
      known = first;
      Index runs = 0, down[4 * Lanes], across[4 * Lanes], offsets[4 * Lanes];
      for (Index column = start; column < std::min(columns, start + span); column += run, runs++) {
        const uint32_t phase = uint32_t(column) / uint32_t(target.channels);
        down[runs] = phase / uint32_t(x.phases), across[runs] = phase % uint32_t(x.phases);
        offsets[runs] = target.offset(0, group, down[runs], across[runs]) + (column - phase * target.channels) * target.channel_stride;
      }
      for (Index row = 0; row < count; row++) {
        const bool is_inside = target.has(top[row], left[row]) && target.has(top[row] + y.phases - 1, left[row] + x.phases - 1);
        T* corner = to + target.offset(image[row], 0, top[row], left[row]);
        const T* found = results + row * span;
        if (is_inside && run == 1) {
          for (Index i = 0; i < runs; i++) corner[offsets[i]] = found[i];
          continue;
        }
        for (Index i = 0; i < runs; i++, found += run) {
          if (!is_inside && !target.has(top[row] + down[i], left[row] + across[i])) continue;
          if (run == Lanes) store(corner + offsets[i], load(found));
          else if (run == 4) std::memcpy(corner + offsets[i], found, 4 * sizeof(T));
          else corner[offsets[i]] = *found;
        }
      }
    }
  }
  return 0;
}

static Index weight_gradient(const Problem& p, T* large, const T* small, T* weight, char* memory) {
  constexpr Index Block = 192;  // For this many pixels, one panel stays in the L1 cache.
  Patches patches{p, p.large, downwards(p, 0), downwards(p, 1)};
  const Index columns = p.small.channels, depth = patches.depth;
  const int width = panel_width(columns);
  const Index span = width * Lanes, panels = parts(columns, span), all = p.groups * panels, size = all * depth * span;
  const Index copies = depth * columns > 16 * patches.count && all >= p.threads ? 1 : copies_for(p, patches.count, 64, size);
  const Index teams = p.threads / copies;
  const bool is_in_place = p.small.has_even_pixels() && p.small.stride[1] == span && columns == span;
  Arena arena{memory};
  patches.reserve(arena);
  T* sums = arena.take(copies * size);
  const bool writes_vectors = columns % Lanes == 0 && p.large.channels % Lanes == 0;
  T* staged = arena.take(writes_vectors * p.threads * Filters::size(p));
  if (!memory) return arena.used;

#pragma omp parallel num_threads(p.threads)
  {
    patches.fill(large);
    alignas(64) T packed[Block * 4 * Lanes];
    Index pixels[Block];
#pragma omp for
    for (Index task = 0; task < copies * teams; task++) {
      const Index copy = task / teams, team = task % teams;
      const Index begin = share(patches.count, copy, copies), end = share(patches.count, copy + 1, copies);
      for (Index first = begin; first < end; first += Block) {
        const Index count = std::min(Block, end - first);
        for (Index row = 0; row < count; row++) {
          if (p.small.has_even_pixels()) {
            pixels[row] = (first + row) * p.small.stride[1];
            continue;
          }
          const uint32_t line = uint32_t(first + row) / uint32_t(p.small.size[1]), image = line / uint32_t(p.small.size[0]);
          pixels[row] = p.small.offset(image, 0, line - image * p.small.size[0], first + row - line * p.small.size[1]);
        }
        for (Index panel = share(all, team, teams); panel < share(all, team + 1, teams); panel++) {
          const Index group = panel / panels, start = panel % panels * span;
          const T* channel = small + (group * columns + start) * p.small.channel_stride;
          for (Index row = 0; !is_in_place && row < count; row++)
            Patches::copy_row(packed + row * span, channel + pixels[row], p.small.channel_stride, std::min(span, columns - start), span);
          const Index part = panel % panels, later = p.groups == 1 && p.small.channel_stride == 1 ? Block * columns : 0;
          const T* next = small + pixels[count - 1];
          Ahead pair[] = {patches.ahead(group, first + Block, first + 2 * Block, part, panels, depth / 8),
                          {next + share(later, part, panels), next + share(later, part + 1, panels), depth / 8}};
          multiply(width, patches.data + group * patches.group_size, patches.steps, depth, patches.rows + first, count,
                   is_in_place ? channel + pixels[0] : packed, span, Write{sums + copy * size + panel * depth * span, span, first > begin, pair});
        }
      }
    }
#pragma omp for
    for (Index panel = 0; panel < all; panel++) {
      T* own = sums + panel * depth * span;
      for (Index copy = 1; copy < copies; copy++)
        for (Index entry = 0; entry < depth * span; entry += Lanes) add_to(own + entry, load(own + copy * size + entry));
      const Index start = panel % panels * span, lanes = std::min(span, columns - start);
      const Filters block{p, p.small_stride, p.large_stride, staged + omp_get_thread_num() * Filters::size(p)};
      for (Index lane = 0; writes_vectors && lane < lanes; lane += Lanes) {
        for (Index c = 0; c < p.large.channels; c += Lanes) {
          for (Index tap = 0; tap < block.taps; tap++)
            for (Index row = 0; row < Lanes; row++) store(block.tap(row, tap), load(own + (tap * p.large.channels + c + row) * span + lane));
          block.write(weight + panel / panels * p.group_stride + (start + lane) * p.small_stride + c * p.large_stride);
        }
      }
      for (Index lane = 0; !writes_vectors && lane < lanes; lane++) {
        T* filter = weight + panel / panels * p.group_stride + (start + lane) * p.small_stride;
        for (Index tap = 0; tap < p.kernel[0] * p.kernel[1]; tap++) {
          T* entry = filter + tap / p.kernel[1] * p.tap_stride[0] + tap % p.kernel[1] * p.tap_stride[1];
          for (Index c = 0; c < p.large.channels; c++) entry[c * p.large_stride] = own[(tap * p.large.channels + c) * span + lane];
        }
      }
    }
  }
  return 0;
}

EXPORT(to_small) { return convolve(*problem, false, large, small, weight, memory); }

EXPORT(to_large) {
  if (!problem->has_unit_stride()) return convolve(*problem, true, small, large, weight, memory);
  const Problem twin = problem->mirrored(weight);
  return convolve(twin, false, small, large, weight, memory);
}

static bool is_finite_weight(const Problem& p, const T* weight) {
  T zero = 0;
  for (Index group = 0; group < p.groups; group++)
    for (Index filter = 0; filter < p.small.channels; filter++)
      for (Index i = 0; i < p.kernel[0]; i++)
        for (Index j = 0; j < p.kernel[1]; j++) {
          const T* tap = weight + group * p.group_stride + filter * p.small_stride + i * p.tap_stride[0] + j * p.tap_stride[1];
          for (Index c = 0; c < p.large.channels; c++) zero += 0 * tap[c * p.large_stride];
        }
  return zero == 0;
}

EXPORT(to_weight) {
  // The vectors run along the small image's channels, so the images exchange roles if it has too few.
  if (!problem->has_unit_stride() || problem->small.channels >= std::min(Lanes, problem->large.channels))
    return weight_gradient(*problem, large, small, weight, memory);
  T* flipped = weight;
  const Problem twin = problem->mirrored(flipped);
  const Index needed = weight_gradient(twin, small, large, flipped, memory);
  // That pads the small image with zeros, so a NaN near the edge of the large one reaches taps that it never meets.
  if (memory && is_finite_weight(*problem, weight)) return needed;
  return std::max(needed, weight_gradient(*problem, large, small, weight, memory));
}
